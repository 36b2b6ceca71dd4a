"""Reads the file given to --routes, and the certificates that it names."""

import json
import logging
from pathlib import Path

from pydantic import ValidationError

from specfleet_api.routes import Routes
from specfleet_gateway.routing.pins import CertificatePins
from specfleet_serving.transport.pinning import fingerprint

log = logging.getLogger(__name__)


class RoutesFile:
    """A file that cannot be read or understood is logged once, and its last good contents stay in force."""

    def __init__(self, path: Path) -> None:
        self.routes: Routes | None = None
        self.pins_by_file: dict[str, CertificatePins] = {}
        self._path = path
        self._last_contents = b""
        self._logged_errors: dict[Path, str] = {}

    def refresh(self) -> bool:
        """Returns whether anything changed. The kubelet keeps these files in memory, so reading does not block."""
        before = (self.routes, self.pins_by_file)
        try:
            self._read_routes()
        except OSError as error:
            self._log_once(self._path, str(error.strerror))
        except ValidationError as error:
            first_error = error.errors(include_input=False)[0]
            location = ".".join(map(str, first_error["loc"])) or "the routes"
            self._log_once(self._path, f"{location}: {first_error['msg']}")

        routes = [*self.routes.revisions, self.routes.mirror] if self.routes else []
        files = [route.certificate for route in routes if route and route.certificate]
        self.pins_by_file = {file: self._read_pins(file) for file in files}
        return (self.routes, self.pins_by_file) != before

    def _read_routes(self) -> None:
        contents = self._path.read_bytes()
        if contents == self._last_contents:
            return
        self._last_contents = contents

        text = contents.decode(json.detect_encoding(contents), "replace").strip()
        if text:
            self.routes = Routes.model_validate_json(text)
            self._logged_errors.pop(self._path, None)

    def _read_pins(self, file: str) -> CertificatePins:
        pins = self.pins_by_file.get(file) or CertificatePins()
        try:
            pins.add_from_file(fingerprint(Path(file).read_text()).fingerprint)
        except (OSError, ValueError) as error:
            self._log_once(Path(file), getattr(error, "strerror", None) or "it is not a PEM certificate")
        return pins.without_expired()

    def _log_once(self, path: Path, error: str) -> None:
        if self._logged_errors.get(path) != error:
            self._logged_errors[path] = error
            log.warning("Ignoring %s: %s", path, error)
