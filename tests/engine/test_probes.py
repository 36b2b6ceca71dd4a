"""At K=0 a draft model runs only for probes, which must neither stall the batch nor become too rare to raise K."""

from unittest import mock

import tiny_model
from engine_harness import GREEDY, Harness
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import Submit
from specfleet_runtime.models.decoder import Decoder
from specfleet_runtime.runner.assemble import LIMITS


def test_a_long_prompt_is_read_in_step_with_the_target_and_reading_does_not_thin_out_probes(tmp_path):
    model = tiny_model.write(tmp_path)
    engine = Harness(CpuKernels(1), model, [DrafterSettings("model", str(model))], k=0).engine
    engine.obey(Submit(0, (7,) * 400, 100, GREEDY))
    launch, read = Decoder.launch, []  # tokens that the draft model has caught up on, in each step

    def count(decoder, rows):
        if decoder is not engine.runner.decoder:
            read[-1] += len(rows.tokens) - len(rows.picks)
        launch(decoder, rows)

    # On this clock reading is dear, and all else is free.
    with mock.patch.object(Decoder, "launch", count), mock.patch("time.thread_time", lambda: sum(read)):
        while not engine.scheduler.idle:
            read.append(0)
            engine.step()
    assert max(read) <= LIMITS["cpu"].rows
    assert engine.stats().probes.count > 20
