"""Each kind of request, to a server and through a gateway."""

import statistics
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import launcher
from gateway_bench.gateway import gateway
from timing import inputs
from timing.clients import Grpc, Http, Work
from timing.inputs import MODEL, SIZES, Fields, Size
from timing.table import GATEWAY_GRPC, GATEWAY_HTTP, GRPC, HTTP, Cell, Row, Yardstick, repeated, timed

ROUNDS = 3
LOOKUPS = 20
REDACTIONS = {
    "secrets": ["--redact=secrets"],
    "personal data": ["--redact=personal-data", "--no-names"],
    "personal data and names": ["--redact=personal-data"],
}

Clients = Mapping[str, Http | Grpc]


def server() -> launcher.Launched:
    """At K = 0, or an answer's time would depend on how well its words are guessed."""
    return launcher.serve(MODEL, "--device=cpu", "--weights=fp8", "--k=0", "--drain-timeout=0")


def backend(served: launcher.Launched) -> str:
    return f"--backend={served.url},admin-port={served.admin.rpartition(':')[2]}"


@contextmanager
def _through_gateway(served: launcher.Launched, *flags: str) -> Iterator[Clients]:
    with (
        gateway(backend(served), "--latency-limit=1m", *flags) as front,
        closing(Http(front.grpc)) as http,
        closing(Grpc(front.grpc)) as rpc,
    ):
        for client in (http, rpc):
            client.tokenize("Connect.")
        yield {GATEWAY_HTTP: http, GATEWAY_GRPC: rpc}


def _plain(direct: Http, work: Work, answers: int) -> float:
    """A greedy completion of as many tokens, which arrive as ids."""
    fields = {
        "prompt": list(range(1000, 1000 + work.read)),
        "n": answers,
        "max_tokens": -(-work.written // answers) or 1,
    }
    return timed(lambda: direct.generate(fields | {"temperature": 0, "ignore_eos": True, "cache_salt": _salt()}))


def _salt() -> str:
    return uuid.uuid4().hex


def _generation(what: str, size: Size, ask: Callable[[int], Fields], clients: Clients, direct: Http) -> Row:
    """A new salt makes a request cold: no prefix, grammar or name is remembered for it. The interfaces take turns."""
    samples: dict[str, list[list[float]]] = {name: [] for name in clients}
    plain = []
    for turn in range(ROUNDS):
        fields: Fields = {"max_tokens": size.tokens, "temperature": 0, "seed": turn} | ask(turn)
        for name, client in clients.items():
            salted, started = fields | {"cache_salt": _salt()}, time.perf_counter()
            work = client.generate(salted)
            samples[name].append([time.perf_counter() - started, timed(partial(client.generate, salted))])
        prompts = len(fields["prompt"]) if isinstance(fields.get("prompt"), list) else 1
        plain.append(_plain(direct, work, prompts * fields.get("n", 1)))
    cells = {name: Cell(*map(statistics.median, zip(*pairs, strict=True))) for name, pairs in samples.items()}
    return Row(f"{what}, {size.name}", cells, Yardstick("plain", statistics.median(plain)))


def _lookup(what: str, calls: Mapping[str, Callable[[], object]]) -> Row:
    return Row(what, {name: repeated(partial(timed, call), LOOKUPS) for name, call in calls.items()})


def _lookups(clients: Clients, admin: Http) -> Iterator[Row]:
    for size in SIZES:
        text = inputs.prose(10 * size.words)
        yield _lookup(f"Tokenize, {size.name}", {name: partial(c.tokenize, text) for name, c in clients.items()})
        tokens = clients[HTTP].tokenize(text)
        yield _lookup(f"Detokenize, {size.name}", {name: partial(c.detokenize, tokens) for name, c in clients.items()})
    yield _lookup("Health", {name: client.health for name, client in clients.items()})
    web = {name: client for name, client in clients.items() if isinstance(client, Http)}
    yield _lookup("`/v1/models`", {name: partial(client.call, "/v1/models") for name, client in web.items()})
    yield _lookup("`/openapi.json`", {HTTP: partial(web[HTTP].call, "/openapi.json")})
    for path in ("/metrics", "/stats"):
        yield _lookup(f"`{path}`", {HTTP: partial(admin.call, path)})


def _letter(size: Size, turn: int) -> Fields:
    return inputs.chat(inputs.letter(size, turn * size.words), ignore_eos=True)


def measure() -> Iterator[Row]:
    with server() as served, ExitStack() as stack:
        served.ready()
        direct, admin = (stack.enter_context(closing(Http(served.address(name)))) for name in ("HTTP", "admin"))
        rpc = stack.enter_context(closing(Grpc(served.grpc)))
        first = inputs.chat(inputs.prose(inputs.SMALL.words), max_tokens=inputs.SMALL.tokens, ignore_eos=True)
        yield _lookup("A server's first chat", {HTTP: partial(direct.generate, first)})
        with _through_gateway(served, "--redact=none") as fronted:
            clients: Clients = {HTTP: direct, GRPC: rpc, **fronted}
            for kinds in zip(*map(inputs.features, SIZES), strict=True):
                for size, (what, fields) in zip(SIZES, kinds, strict=True):
                    yield _generation(what, size, partial(lambda same, _: same, fields), clients, direct)
            yield from _lookups(clients, admin)
        for kind, flags in REDACTIONS.items():
            with _through_gateway(served, *flags) as fronted:
                for size in SIZES:
                    yield _generation(f"Redacting {kind}", size, partial(_letter, size), fronted, direct)
