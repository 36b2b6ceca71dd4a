"""How the stages of a pipeline find each other, when each is started separately.

Stage 0 listens on the group port. Every connection to it begins with the handshake, and nothing is parsed before that.

1. A later stage connects and sends `join`, with its number and settings. Stage 0 replies `accepted` or `refused`. This
   connection becomes their `StageLink`.
2. The later stage connects once more for each of its ranks, and sends `channel` with the rank. Both servers then take
   that socket out of their event loops. It becomes the control channel between that worker and the driver.
3. Once all stages are there at the same time, stage 0 closes the port and sends each of them `start`.
"""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
from dataclasses import dataclass, field, replace
from typing import Any

from specfleet_api.pod import GROUP_KEY_VARIABLE, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.server.options import StagePlacement
from specfleet_runtime.server.processes import handshake
from specfleet_runtime.server.processes.stage_link import StageLink, StageMessage, read_message, write_message
from specfleet_serving.auth import peer_keys
from specfleet_serving.process import cannot_listen, format_address
from specfleet_serving.transport.connections import bind_host

# Every stage must have the same values of these.
SHARED_SETTINGS = (
    "model",
    "adapter",
    "device",
    "weights",
    "activations",
    "kv_cache",
    "max_context",
    "max_num_seqs",
    "max_num_batched_tokens",
    "tensor_parallel",
    "pipeline_parallel",
)
RETRY_SECONDS = 0.5
FIRST_MESSAGE_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass
class StageConnections:
    """One side's ends of the connections between stage 0 and a later stage."""

    link: StageLink
    channels: dict[int, socket.socket] = field(default_factory=dict)  # by the worker's rank

    async def close(self) -> None:
        for channel in self.channels.values():
            channel.close()
        await self.link.close()


def group_key(host: str) -> bytes:
    """Only stages that meet on loopback may do without a key."""
    key = peer_keys.from_environment(GROUP_KEY_VARIABLE)
    if not key and not _is_loopback(host):
        raise StartError(
            "Stages that meet over a network need a key, or anybody could join them and be sent prompts. "
            f"Set {GROUP_KEY_VARIABLE} to the same value for all of them; `openssl rand -hex 32` makes one."
        )
    return key


async def join_first_stage(
    settings: EngineSettings, placement: StagePlacement
) -> tuple[StageConnections, EngineSettings]:
    """Also returns the settings with stage 0's commits. It retries, as that stage may not resolve yet or restart."""
    address = format_address(placement.leader, placement.port)
    key = group_key(placement.leader)
    logged_reason = None
    while True:
        try:
            connections, start = await _try_to_join(settings, placement, key)
        except handshake.KeyRefused:
            raise StartError(f"Stage 0 at {address} has another {GROUP_KEY_VARIABLE} than this stage.") from None
        except UnicodeError:
            raise StartError(f"{placement.leader!r} is not a host's name or address; change --leader.") from None
        except OSError as error:
            reason = error.strerror or "no answer"
            if reason != logged_reason:
                log.info("Waiting for stage 0 at %s (%s)", address, reason)
                logged_reason = reason
            await asyncio.sleep(RETRY_SECONDS)
        else:
            log.info("Joined stage 0 at %s", address)
            return connections, replace(
                settings, revision=start["revision"], adapter_revision=start["adapter_revision"]
            )


async def _try_to_join(
    settings: EngineSettings, placement: StagePlacement, key: bytes
) -> tuple[StageConnections, StageMessage]:
    reader, writer = await handshake.connect(placement.leader, placement.port, key)
    link = StageLink(0, reader, writer)
    connections = StageConnections(link)
    try:
        link.send("join", stage=placement.stage, settings=_shared_settings(settings))
        await _expect(link, "accepted")

        first_rank = placement.stage * settings.tensor_parallel
        for rank in range(first_rank, first_rank + settings.tensor_parallel):
            _, writer = await handshake.connect(link.peer_address, placement.port, key)
            write_message(writer, {"type": "channel", "rank": rank})
            connections.channels[rank] = await _detach_socket(writer)

        return connections, await _expect(link, "start")
    except BaseException:
        await connections.close()
        raise


async def _expect(link: StageLink, message_type: str) -> StageMessage:
    try:
        message = await link.receive() or {}
    except StartError:
        raise ConnectionError(0, "it stopped responding") from None

    if message.get("type") == "refused":
        raise StartError(str(message["reason"]))
    if message.get("type") != message_type:
        raise ConnectionError(0, "it closed the connection")
    return message


class StageListener:
    """Stage 0's side. A stage that leaves before the last one has joined is waited for again."""

    def __init__(self, settings: EngineSettings, placement: StagePlacement) -> None:
        self._settings = settings
        self._placement = placement
        self._key = group_key(placement.host)
        self._stages: dict[int, StageConnections] = {}
        self._departures: dict[int, asyncio.Task[Any]] = {}  # Each ends if its stage leaves.
        self._all_joined = asyncio.Event()

    async def wait_for_stages(self) -> dict[int, StageConnections]:
        """Returns them by stage, once it has told them to start."""
        host = self._placement.host
        try:
            server = await asyncio.start_server(self._accept, bind_host(host), self._placement.port)
        except OSError as error:
            raise cannot_listen(host, self._placement.port, "the other stages", "--group-port", error) from None

        bound_port = server.sockets[0].getsockname()[1]
        log.info("Waiting for the other stages on %s", format_address(host, bound_port))
        try:
            await self._all_joined.wait()
        finally:
            server.close()

        for departure in self._departures.values():
            departure.cancel()
        await asyncio.wait(self._departures.values())  # A link can have only one reader at a time.
        for connections in self._stages.values():
            connections.link.send(
                "start", revision=self._settings.revision, adapter_revision=self._settings.adapter_revision
            )
        return self._stages

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not await handshake.authenticate(reader, writer, self._key):
            return

        message = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
                message = await read_message(reader)

        match message:
            case {"type": "join", "stage": int(stage), "settings": dict(settings)}:
                await self._accept_stage(stage, settings, StageLink(stage, reader, writer))
            case {"type": "channel", "rank": int(rank)}:
                self._accept_channel(rank, await _detach_socket(writer))
            case _:
                writer.close()

    async def _accept_stage(self, stage: int, settings: dict[str, Any], link: StageLink) -> None:
        mismatch = self._describe_mismatch(stage, settings)
        if mismatch:
            log.warning("%s", mismatch)
            link.send("refused", reason=mismatch)
        if mismatch or stage in self._stages or not 0 < stage < self._settings.pipeline_parallel:
            await link.close()
            return

        log.info("Stage %d has joined from %s", stage, link.peer_address)
        self._stages[stage] = StageConnections(link)
        link.send("accepted")

        self._departures[stage] = asyncio.create_task(link.receive())
        await asyncio.gather(self._departures[stage], return_exceptions=True)
        if not self._all_joined.is_set():
            log.info("Stage %d has left", stage)
            await self._stages.pop(stage).close()

    def _accept_channel(self, rank: int, channel: socket.socket) -> None:
        tp_size = self._settings.tensor_parallel
        connections = self._stages.get(rank // tp_size)
        if connections is None or rank in connections.channels:
            channel.close()
            return

        connections.channels[rank] = channel
        num_channels = sum(len(each.channels) for each in self._stages.values())
        if num_channels == tp_size * (self._settings.pipeline_parallel - 1):
            self._all_joined.set()

    def _describe_mismatch(self, stage: int, settings: dict[str, Any]) -> str | None:
        for name, expected in _shared_settings(self._settings).items():
            actual = settings.get(name)
            if actual != expected:
                flag = "the model" if name == "model" else f"--{name.replace('_', '-')}"
                return f"Stage {stage} has {actual!r:.200} for {flag}, but stage 0 has {expected!r}."
        return None


async def _detach_socket(writer: asyncio.StreamWriter) -> socket.socket:
    """Takes a connection out of the event loop and leaves it open. The peer must send nothing more until `start`."""
    descriptor = writer.get_extra_info("socket").fileno()
    detached = socket.socket(fileno=os.dup(descriptor))
    detached.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    writer.close()
    await writer.wait_closed()
    return detached


def _shared_settings(settings: EngineSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in SHARED_SETTINGS}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
