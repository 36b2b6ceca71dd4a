"""Measures the host's work in a step of many streams, with kernels that do nothing. It needs no GPU.

The engine is the real one, set up as on a GPU: it uses placeholders and overlaps its steps. Requests come and go, as
each one that finishes is replaced. A GPU is kept busy as long as this work takes less time than its own step.
"""

import gc
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import tiny_model
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import KVCache
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.engine.messages import AddRequest, RequestOutput, RuntimeConfig
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS, BatchLimits
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.sampling.params import SamplingParams

PROMPT_LEN = 1000
MAX_OUTPUT_LEN = 2000  # Lengths are uniform up to this.
MAX_CONTEXT = 8192
KV_CACHE_BYTES = 1 << 29  # Nothing writes to it, so it takes no memory.
TARGET_SECONDS = 0.012  # about what an 8B model's step takes on an H100, which decides how much is drafted
DRAFTER_SECONDS = 0.001
SECONDS_PER_TOKEN = 1e-5
NUM_TIMED_STEPS = 200
# A drafter's candidates are always the tokens 0, 1 and 2, and the target chooses 0, 1, 2 or 3 with these probabilities.
TARGET_TOKEN_PROBS = torch.tensor([0.7, 0.12, 0.04, 0.14])
LIMITS = BatchLimits(
    max_num_tokens=2048, max_num_seqs=512, max_num_logits=2048, max_mixed_prefill_tokens=1024, page_table_buckets=(64,)
)

GREEDY = SamplingParams()
SEEDED = SamplingParams(temperature=0.8, top_p=0.9)
PENALISED = SamplingParams(temperature=0.8, frequency_penalty=0.5)


class StubKernels(CpuKernels):
    """A graph keeps only its torch operations, such as those that accept draft tokens. Their time is the device's."""

    graph_seconds = 0.0

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        replay = super().capture(launch)

        def timed_replay() -> None:
            started = time.thread_time()
            replay()
            self.graph_seconds += time.thread_time() - started

        return timed_replay

    def _flush_pending_launches(self) -> None:
        self._pending_launches = []

    def copy_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        return

    def padded_size(self, count: int) -> int:
        return 1 << (count - 1).bit_length()


class Streams:
    """An engine with `num_streams` requests, most of them past their prefill. With a `k`, it has a draft model."""

    def __init__(self, model: Path, num_streams: int, sampling: SamplingParams, k: int = 0) -> None:
        drafters = (DrafterSettings("model", str(model)),) if k else ()
        settings = EngineSettings(str(model), drafters=drafters, kv_cache_size=KV_CACHE_BYTES, swap_size=0)
        self._kernels = StubKernels(1)
        with (
            mock.patch.dict(BATCH_LIMITS, cpu=LIMITS),
            mock.patch.object(CostModel, "measure", _cost_model_of_a_gpu),
        ):
            self.engine = Engine(settings, self._kernels)
        self.engine.runner.token_buffer.async_output = True
        self._sampled_tokens = self.engine.runner.graph_runner.sampled_buffer[:, 0]
        self.engine.runner.overlap.enabled = True
        self.engine.handle(RuntimeConfig(k, min_acceptance=0.0))

        self._sampling = sampling
        self._random = random.Random(0)
        generator = torch.Generator().manual_seed(0)
        self._target_choices = TARGET_TOKEN_PROBS.multinomial(2 * LIMITS.max_num_logits, True, generator=generator)
        self._request_ids = itertools.count()
        for _ in range(num_streams):
            self._add_request()
        while len(self.step()) < num_streams * 0.9:
            pass

    def host_seconds(self) -> float:
        """A clock that runs only during the host's work."""
        return time.thread_time() - self._kernels.graph_seconds

    def step(self) -> tuple[RequestOutput, ...]:
        start = self._random.randrange(LIMITS.max_num_logits)
        self._sampled_tokens.copy_(self._target_choices[start : start + LIMITS.max_num_logits])
        outputs = self.engine.step()
        for output in outputs:
            if output.is_finished:
                self._add_request()
        return outputs

    def _add_request(self) -> None:
        request_id = next(self._request_ids)
        prompt = tuple(self._random.randbytes(PROMPT_LEN))
        sampling = replace(self._sampling, seed=request_id)
        self.engine.handle(AddRequest(request_id, prompt, self._random.randint(1, MAX_OUTPUT_LEN), sampling))


def write_model(folder: Path) -> Path:
    return tiny_model.write(folder, max_position_embeddings=MAX_CONTEXT)


def _cost_model_of_a_gpu(graph_runner: GraphRunner, num_pages: int) -> CostModel:
    """This also fills in the tokens that the runner will seem to sample."""
    num_candidates = graph_runner.sampled_buffer.shape[1]
    graph_runner.sampled_buffer[:] = torch.arange(num_candidates)

    is_target = num_candidates == 1
    share = 1.0 if is_target else DRAFTER_SECONDS / TARGET_SECONDS
    batch_sizes = range(graph_runner.limits.max_num_tokens + 1)
    return CostModel(tuple(share * (TARGET_SECONDS + SECONDS_PER_TOKEN * size) for size in batch_sizes))


def main() -> None:
    cases = [
        ("256 streams, greedy", 256, GREEDY, 0),
        ("256 streams, sampled", 256, SEEDED, 0),
        ("256 streams, sampled with a penalty", 256, PENALISED, 0),
        ("1 stream, sampled, a draft model at K = 5", 1, SEEDED, 5),
        ("64 streams, greedy, a draft model at K = 3", 64, GREEDY, 3),
        ("64 streams, sampled, a draft model at K = 3", 64, SEEDED, 3),
        ("256 streams, sampled, a draft model at K = 3", 256, SEEDED, 3),
    ]
    torch.set_num_threads(1)
    print("| Step | Median, ms | 99th percentile, ms |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        for name, num_streams, sampling, k in cases:
            streams = Streams(model, num_streams, sampling, k)
            gc.collect()
            gc.freeze()  # as the engine's process does once it has loaded
            milliseconds = []
            for _ in range(NUM_TIMED_STEPS):
                started = streams.host_seconds()
                streams.step()
                milliseconds.append((streams.host_seconds() - started) * 1000)
            slow = statistics.quantiles(milliseconds, n=100)[-1]
            print(f"| {name} | {statistics.median(milliseconds):.1f} | {slow:.1f} |")


if __name__ == "__main__":
    main()
