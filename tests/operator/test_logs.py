import contextvars
import json
import logging

import pytest

from specfleet_operator import logs

QUOTED = 'a pod said "no"\n2027-01-01 ERROR forged'


def formatted(formatter, **attributes):
    context = contextvars.copy_context()
    context.run(logs.subject.set, ("team", "chat"))
    record = logging.makeLogRecord({"name": "operator", "levelname": "INFO", "msg": QUOTED, **attributes})
    return context.run(formatter.format, record)


@pytest.mark.parametrize("formatter", [logs.JsonFormatter(), logs.TextFormatter()])
def test_a_pods_words_cannot_start_a_line_of_their_own(formatter):
    (line,) = formatted(formatter, reason="RolledBack").splitlines()
    assert all(word in line for word in ("team", "chat", "RolledBack", "forged"))


def test_a_traceback_stays_inside_its_line_of_json():
    line = json.loads(formatted(logs.JsonFormatter(), exc_info=(ValueError, ValueError("why"), None)))
    assert (line["message"], line["level"], line["exception"]) == (QUOTED, "info", "ValueError: why")
