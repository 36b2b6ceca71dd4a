import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from serving import until
from specfleet_serving.observability.access_log import MAX_QUEUED_LINES, AccessEntry, AccessLog


def test_a_blocked_reader_costs_lines_which_are_counted_and_blocks_no_request(monkeypatch):
    num_requests = 2 * MAX_QUEUED_LINES
    read_end, write_end = os.pipe()
    with ThreadPoolExecutor(1) as thread, os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        log = AccessLog(enabled=True)
        for number in range(num_requests):
            log.write(AccessEntry(str(number), "POST", "/tokenize", status=200))

        output = thread.submit(reader.readlines)
        until(log._lines.empty)
        log.write(AccessEntry("last", "POST", "/tokenize", status=200))
        log.close()

        stdout.close()
        lines = [json.loads(line) for line in output.result()]

    num_dropped = sum(line.get("dropped_lines", 0) for line in lines)
    assert num_dropped > 0
    assert sum("request_id" in line for line in lines) + num_dropped == num_requests + 1
    assert lines[-1]["request_id"] == "last"


def test_a_log_that_is_off_writes_nothing(capfd):
    log = AccessLog(enabled=False)
    log.write(AccessEntry("id", "POST", "/tokenize", status=200))
    log.close()
    assert capfd.readouterr().out == ""
