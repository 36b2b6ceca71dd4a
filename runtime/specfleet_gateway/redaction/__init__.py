"""Takes secrets and personal data out of a request, and puts the personal data back into its answer."""

from specfleet_gateway.redaction.answers import Restorer
from specfleet_gateway.redaction.name_model import NameModelError
from specfleet_gateway.redaction.redactor import Redacted, Redactor

__all__ = ["NameModelError", "Redacted", "Redactor", "Restorer"]
