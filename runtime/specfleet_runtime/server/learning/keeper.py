"""Makes the engine follow the pod's learning annotation, and keeps a copy of the learned drafter that it uses.

The engine's statistics say which drafter that is. Weights reach the server from the engine, from the store or from
another pod, and are kept once the statistics name their digest. So messages that cross in the pipe do no harm.
"""

import asyncio
import logging
import os
import random
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from specfleet_api.learning import DRAFTER_DIR_VARIABLE, LearningConfig
from specfleet_api.refusals import fingerprint
from specfleet_api.settings import LearningMode
from specfleet_api.stats import DrafterSharing, LearningStats
from specfleet_runtime.engine.messages import LearnedDrafter
from specfleet_runtime.server.learning import transfer
from specfleet_runtime.server.learning.store import DrafterStore
from specfleet_runtime.server.learning.transfer import DrafterWeights, FetchError, Receiver
from specfleet_runtime.server.processes.engine_process import EngineProcess
from specfleet_runtime.server.service import InferenceService

POLL_SECONDS = 0.2
RETRY_SECONDS = 2.0  # A source refuses a reader until its own annotation has arrived.
WARN_AFTER_FAILURES = 10
STANDALONE_CONFIG = LearningConfig(lineage="local", trains=True)  # For `serve --learn`, with no annotation.

log = logging.getLogger(__name__)


class DrafterKeeper:
    def __init__(self, engine: EngineProcess, service: InferenceService, mode_by_flag: LearningMode) -> None:
        self._engine = engine
        self._service = service
        self._default_config = STANDALONE_CONFIG if mode_by_flag == "train" else None
        self._config = self._default_config
        self._lineage: str | None = None  # It is set once the engine has forgotten any other, and the store was read.

        folder = os.environ.get(DRAFTER_DIR_VARIABLE)
        self._store = DrafterStore(Path(folder)) if folder else None
        self._receiver = Receiver()
        self._num_failures = 0
        self._retry_at = 0.0

        self._in_use = DrafterWeights()
        self._learned: deque[bytes] = deque(maxlen=2)  # What the engine has sent, until its digest is computed.
        self._announced: deque[DrafterWeights] = deque(maxlen=2)  # What the engine's statistics may name next.
        engine.on_learned_drafter = lambda message: self._learned.append(message.weights)
        service.may_learn_from = self._may_learn_from

    def configure(self, config: LearningConfig | None) -> None:
        self._config = config or self._default_config

    @property
    def sharing(self) -> DrafterSharing | None:
        if self._lineage is None:
            return None
        return DrafterSharing(self._receiver.public_key, self._lineage, self._in_use.digest)

    async def send_to_peer(self, request: web.Request) -> web.StreamResponse:
        return await transfer.send(request, self._in_use, self._config.readers if self._config else ())

    async def run(self) -> NoReturn:
        while True:
            config = self._config
            if self._lineage and not (config and config.lineage == self._lineage):
                await self._forget(config)
            elif config and not self._lineage:
                await self._begin(config)
            elif config:
                self._service.set_learning("train" if config.trains else "hold")
                await self._follow_engine(config.lineage)
                await self._change_drafter(config)
            await asyncio.sleep(POLL_SECONDS)

    @property
    def _stats(self) -> LearningStats:
        return self._service.metrics.engine_stats.learning or LearningStats(refusal="It cannot learn.")

    def _may_learn_from(self, caller: bytes) -> bool:
        config = self._config
        if config is None:
            return False
        return not (config.excluded_keys and fingerprint(caller) in config.excluded_keys)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():  # noqa: ASYNC110 (the statistics come with no signal)
            await asyncio.sleep(POLL_SECONDS)

    async def _forget(self, successor: LearningConfig | None) -> None:
        """Discards the engine's samples, and the drafter wherever it is."""
        self._lineage = None
        self._in_use = DrafterWeights()
        self._service.set_learning("off")
        if self._store:
            await asyncio.to_thread(self._store.delete_all, successor.lineage if successor else None)
        await self._wait_until(lambda: self._stats.mode == "off" or bool(self._stats.refusal))
        self._learned.clear()
        self._announced.clear()
        log.info("Discarded all that was learned")

        # The engine was told that it may learn from these requests, before their tenant was left out.
        callers = self._service.running_callers()
        excluded = {request_id for request_id, caller in callers.items() if not self._may_learn_from(caller)}
        await self._wait_until(lambda: excluded.isdisjoint(self._service.running_callers()))

    async def _begin(self, config: LearningConfig) -> None:
        self._service.set_learning("train" if config.trains else "hold")
        stored = await asyncio.to_thread(self._store.load, config.lineage) if self._store else b""
        if stored:
            weights = await DrafterWeights.of(stored)
            await self._install(weights, "the volume")
            if self._stats.drafter == weights.digest:
                self._in_use = weights
        self._lineage = config.lineage

    async def _follow_engine(self, lineage: str) -> None:
        while self._learned:
            self._announced.append(await DrafterWeights.of(self._learned.popleft()))

        digest = self._stats.drafter
        weights = next((each for each in (*self._announced, DrafterWeights()) if each.digest == digest), None)
        if weights is None or digest == self._in_use.digest:
            return
        self._in_use = weights
        while weights in self._announced:
            self._announced.popleft()  # Those before it are out of date too.
        if self._store:
            await asyncio.to_thread(self._store.save, lineage, weights.data)

    async def _change_drafter(self, config: LearningConfig) -> None:
        stats = self._stats
        if config.drafter is None or config.drafter == stats.drafter or stats.refusal:
            return
        if not config.drafter:
            await self._install(DrafterWeights(), "the operator")
        elif config.sources and config.drafter != stats.rejected and time.monotonic() >= self._retry_at:
            await self._fetch(random.choice(config.sources), config.drafter)

    async def _fetch(self, source: str, digest: str) -> None:
        try:
            weights = await self._receiver.fetch(source, digest)
        except FetchError as error:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._num_failures += 1
            if self._num_failures == WARN_AFTER_FAILURES:
                log.warning("Cannot fetch drafter %.12s, and will keep trying: %s %s", digest, source, error)
            return
        self._num_failures = 0
        await self._install(weights, source)

    async def _install(self, weights: DrafterWeights, origin: str) -> None:
        """Returns once the engine has taken the weights or rejected them, or has changed to a drafter of its own."""
        digest = weights.digest
        before = self._stats.drafter
        self._announced.append(weights)
        self._engine.send(LearnedDrafter(weights.data))

        def is_rejected() -> bool:
            return bool(self._stats.refusal or (digest and self._stats.rejected == digest))

        await self._wait_until(lambda: self._stats.drafter == digest or self._stats.drafter != before or is_rejected())
        if self._stats.drafter == digest:
            log.info("Changed to the learned drafter %.12s, from %s", digest or "(none)", origin)
        elif is_rejected():
            cause = self._stats.refusal or self._stats.rejection
            log.warning("Cannot use the learned drafter %.12s, from %s: %s", digest, origin, cause)
