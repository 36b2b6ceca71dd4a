import os
import signal

import pytest

from pooling import Pool
from specfleet_api.pod import Exit

pytestmark = pytest.mark.skipif("SPECFLEET_SLOW_TESTS" not in os.environ, reason="it is slow: make test-slow")


def test_a_pool_whose_engine_hangs_exits_and_says_so(model, tmp_path):
    with Pool(model, "--termination-log", tmp_path / "why") as pool:
        os.kill(int(pool.ready().logged(r"engine as process (\d+)\n")), signal.SIGSTOP)
        assert pool.process.wait(300) == Exit.CRASHED
    assert "silent" in (tmp_path / "why").read_text()
