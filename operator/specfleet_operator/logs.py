"""The operator's log. Each line of a worker names its deployment, without the caller's help."""

import json
import logging
from contextvars import ContextVar

from specfleet_api.units import format_time

EXTRAS = ("reason", "revision")  # what a caller may add through `extra`

subject: ContextVar[tuple[str, str] | None] = ContextVar("subject", default=None)  # a namespace and a name


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if about := subject.get():
            line["namespace"], line["deployment"] = about
        line |= {name: getattr(record, name) for name in EXTRAS if hasattr(record, name)}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = (record.levelname, record.name, "/".join(subject.get() or ()), getattr(record, "reason", ""))
        # A message may quote a pod's last words, which must not start a line of their own.
        return f"{format_time(record.created)} {' '.join(filter(None, words))}: {' '.join(record.message.splitlines())}"


def configure(format: str, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter({"json": JsonFormatter, "text": TextFormatter}[format]())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # it would log every watch event
    logging.getLogger("specfleet_operator").setLevel(logging.DEBUG if verbose else logging.INFO)
