"""Each of the soak's checks is given a run that should pass, and runs that should not."""

import copy
import random
from dataclasses import replace

import pytest
from aiohttp import web

from soak import clients, kills, verdicts
from soak.clients import SoakRequest
from soak.deployments import DIRECT, VIA_GATEWAY
from soak.kills import API_SERVER, COMPONENTS, DELETED, FORCE_DELETED, GATEWAY, NODE, OPERATOR, RUNTIME, Kill
from soak.processes import PRODUCT_KINDS, ProcessHistory
from soak.responses import ReceivedResponse, RequestEnding, classify, classify_bad_input
from soak.run import SoakRound
from soak.traffic import UNSEEDED_STREAM, SoakOutcome
from specfleet_api import status as api
from specfleet_api.stats import EngineInfo, EngineStats, PodStats

SECONDS = 1800


def response(text="abc", logprobs=(-1, -2, -3), finish_reason="length", index=0, completion_tokens=3, **fields):
    received = ReceivedResponse(completion_tokens=completion_tokens, **fields)
    received.add(index, text, list(logprobs), finish_reason)
    return received


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        (response(), RequestEnding.ANSWERED),
        (response("abd"), RequestEnding.WRONG),
        (response(logprobs=(-1, -2, -3.000001)), RequestEnding.WRONG),
        (response(finish_reason="stop"), RequestEnding.WRONG),
        (response(completion_tokens=4), RequestEnding.WRONG),
        (response(index=1), RequestEnding.WRONG),
        (response("ab", (-1, -2)), RequestEnding.WRONG),  # cut, and passed off as finished
        (response("ab", (-1, -2), None, completion_tokens=None), RequestEnding.CUT_SILENTLY),
        (response(completion_tokens=None), RequestEnding.CUT_SILENTLY),
        (ReceivedResponse(), RequestEnding.CUT_SILENTLY),
        (response("ab", (-1, -2), None, error="reset"), RequestEnding.FAILED),
        (response("ax", (-1, -2), None, error="reset"), RequestEnding.WRONG),
        (response("a", (-1,), None, interrupted=RequestEnding.ABANDONED), RequestEnding.ABANDONED),
        (response("a", (-5,), None, interrupted=RequestEnding.ABANDONED), RequestEnding.WRONG),
        (ReceivedResponse(interrupted=RequestEnding.HUNG), RequestEnding.HUNG),
    ],
)
def test_a_response_is_compared_with_the_reference_however_it_ended(received, expected):
    assert classify(received, response()) is expected


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        (ReceivedResponse(status=400, error="bad"), RequestEnding.REFUSED),
        (ReceivedResponse(status=500, error="fault"), RequestEnding.WRONG_STATUS),
        (response(), RequestEnding.WRONG_STATUS),
        (ReceivedResponse(error="reset"), RequestEnding.FAILED),
        (ReceivedResponse(interrupted=RequestEnding.HUNG), RequestEnding.HUNG),
    ],
)
def test_bad_input_must_get_its_own_status(received, expected):
    assert classify_bad_input(received, 400) is expected


@pytest.mark.parametrize(
    ("end", "expected"),
    [("orderly", RequestEnding.CUT_SILENTLY), ("reset", RequestEnding.FAILED), ("event", RequestEnding.FAILED)],
)
async def test_a_stream_that_stops_short_counts_as_an_error_only_if_the_client_is_told(end, expected):
    async def stop_short(request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n')
        if end == "event":
            await stream.write(b'data: {"error": {"message": "The engine died."}}\n\ndata: [DONE]\n\n')
        if end == "reset":
            request.transport.abort()
        return stream

    runner = web.ServerRunner(web.Server(stop_short))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    host, port = runner.addresses[0]

    received = ReceivedResponse()
    async with clients.http_connection(host, port) as send:
        await send(SoakRequest({"prompt": "hi"}), received)
    await runner.cleanup()
    assert classify(received, response()) is expected


def readings(k, accepted):
    engine = EngineStats(k=k, preemptions=5, swaps=2, prefix_hits=64, accepted_by_depth=[accepted])
    info = EngineInfo("cpu", "fp8", "fp8", 2048, 1024, 258, {})
    return {route: {"older": PodStats(route, info, copy.copy(engine))} for route in (DIRECT, VIA_GATEWAY)}


@pytest.fixture
def rounds():
    """A kill every 100 s, with 20 s to recover."""
    return [
        SoakRound(
            kill=kills.KILLS_BY_COMPONENT[component][0],
            killed_at=100 * index,
            recovered_at=100 * index + 20,
            num_resumed=3,
            after_recovery=readings(k=index, accepted=10 * index),
            audit=readings(k=index, accepted=10 * index + 5),
        )
        for index, component in enumerate(COMPONENTS)
    ]


def outcome(end=RequestEnding.ANSWERED, route=VIA_GATEWAY, protocol="HTTP", sent_at=-1, had_output=True):
    return SoakOutcome(route, protocol, "normal", sent_at, sent_at + 2, end, had_output)


OUTCOMES = [
    outcome(RequestEnding.FAILED, sent_at=100 * COMPONENTS.index(GATEWAY)),
    replace(outcome(), behavior=UNSEEDED_STREAM),
    outcome(route=DIRECT),
]


def history(mib_per_minute=0.0, files_per_minute=0.0, seconds=SECONDS):
    """A process that warms up, has passing peaks, and leaks at the given rates."""
    rng = random.Random(0)
    times = list(range(0, seconds, 5))
    memory_mib = []
    for at in times:
        warm_up = min(at / 10, 20)
        peak = 30 if rng.random() < 0.1 else 0
        memory_mib.append(100 + warm_up + peak + mib_per_minute * at / 60)
    open_files = [20 + rng.randrange(10) + files_per_minute * at / 60 for at in times]
    return ProcessHistory(times, memory_mib, open_files)


def histories(faulty_kind=None, **fault):
    return {(kind, 1): history(**fault) if kind == faulty_kind else history() for kind in PRODUCT_KINDS}


def watching_statuses(**fields):
    rollout = api.RolloutProgress(revision="new", phase="Watching", since=0, evidence_since=0, k=5)
    return {VIA_GATEWAY: api.Status(**{"latest_revision": "new", "rollout": rollout} | fields)}


def has_fault(verdict, words):
    return any(words in fault for fault in verdict.faults)


def test_a_sound_run_meets_every_verdict(rounds):
    found = (
        verdicts.check_outputs(OUTCOMES, rounds),
        verdicts.check_pages(rounds),
        verdicts.check_endings(OUTCOMES, rounds),
        verdicts.check_resuming(OUTCOMES, rounds),
        verdicts.check_memory(histories(), SECONDS),
        verdicts.check_recovery(rounds, watching_statuses()),
    )
    assert [verdict.faults for verdict in found] == [[]] * 6


def test_one_wrong_answer_is_a_miss_and_so_is_a_route_that_answered_nothing(rounds):
    assert has_fault(verdicts.check_outputs([*OUTCOMES, outcome(RequestEnding.WRONG)], rounds), "1 differed")
    assert has_fault(
        verdicts.check_outputs([*OUTCOMES, outcome(RequestEnding.ABANDONED, protocol="gRPC")], rounds),
        "nothing was answered",
    )


def test_right_answers_prove_nothing_unless_drafts_were_accepted_while_k_moved(rounds):
    unaccepted = [replace(soak_round, audit=soak_round.after_recovery) for soak_round in rounds]
    unmoved = [replace(soak_round, after_recovery=readings(5, 0), audit=readings(5, 9)) for soak_round in rounds]
    assert has_fault(verdicts.check_outputs(OUTCOMES, unaccepted), "drafts")
    assert has_fault(verdicts.check_outputs(OUTCOMES, unmoved), "drafts")


@pytest.mark.parametrize(
    ("name", "value"), [("kv_usage", 1 / 30), ("kv_usage", -1 / 30), ("swapped_pages", 1), ("waiting", 1)]
)
def test_anything_held_at_one_audit_is_a_miss(rounds, name, value):
    setattr(rounds[1].audit[VIA_GATEWAY]["older"].engine, name, value)
    assert has_fault(verdicts.check_pages(rounds), "with no client")


def test_audits_prove_nothing_if_every_engine_was_young_or_none_was_short_of_pages(rounds):
    rounds[-1].audit[VIA_GATEWAY]["older"].boot = "another"
    assert has_fault(verdicts.check_pages(rounds), "lived from the first audit")
    for soak_round in rounds:
        for pods in soak_round.audit.values():
            pods["older"].engine.swaps = 0
    assert has_fault(verdicts.check_pages(rounds), "not swapped")
    assert verdicts.check_pages([]).faults


@pytest.mark.parametrize("end", [RequestEnding.HUNG, RequestEnding.CUT_SILENTLY, RequestEnding.WRONG_STATUS])
def test_no_kill_excuses_a_request_with_neither_an_answer_nor_an_error(rounds, end):
    assert has_fault(verdicts.check_endings([*OUTCOMES, outcome(end)], rounds), "neither an answer")


@pytest.mark.parametrize(
    ("kill", "fields", "excused"),
    [
        (Kill(RUNTIME, "engine", DIRECT), {"route": DIRECT, "had_output": False}, True),
        (Kill(RUNTIME, "engine", DIRECT), {"route": DIRECT, "sent_at": 521}, False),
        (Kill(RUNTIME, "engine", DIRECT), {"route": DIRECT, "sent_at": 497}, False),
        (Kill(RUNTIME, "engine", DIRECT), {}, False),
        (Kill(RUNTIME, FORCE_DELETED, VIA_GATEWAY), {}, False),
        (Kill(NODE, kills.CUT_OFF, VIA_GATEWAY), {}, False),
        (Kill(NODE, kills.STOPPED, VIA_GATEWAY), {"route": DIRECT}, False),
        (Kill(RUNTIME, FORCE_DELETED, VIA_GATEWAY), {"had_output": False}, False),
        (Kill(RUNTIME, DELETED, VIA_GATEWAY), {}, False),
        (Kill(GATEWAY, "Envoy", VIA_GATEWAY), {"had_output": False}, True),
        (Kill(OPERATOR, "operator", VIA_GATEWAY), {}, False),
        (Kill(API_SERVER, "API server", VIA_GATEWAY), {}, False),
    ],
)
def test_an_error_is_excused_only_by_an_abrupt_kill_on_its_own_route(rounds, kill, fields, excused):
    failed = outcome(RequestEnding.FAILED, **{"sent_at": 499} | fields)
    assert (
        has_fault(verdicts.check_endings([*OUTCOMES, failed], [*rounds, SoakRound(kill, 500, 520)]), "no cause")
        != excused
    )


def test_a_run_in_which_no_stream_was_cut_is_a_miss(rounds):
    assert verdicts.check_endings([outcome()], rounds).faults == ["no kill cut a stream"]


@pytest.mark.parametrize("component", [RUNTIME, NODE])
def test_a_loss_behind_the_gateway_must_harm_nobody_and_must_move_a_stream(rounds, component):
    loss = rounds[COMPONENTS.index(component)]
    broken = outcome(RequestEnding.FAILED, sent_at=loss.killed_at)
    assert has_fault(verdicts.check_resuming([*OUTCOMES, broken], rounds), "1 were harmed")
    loss.num_resumed = 0
    assert verdicts.check_resuming(OUTCOMES, rounds).faults == [
        f"no stream was resumed after the loss of a {component}"
    ]


def test_a_run_in_which_only_seeded_streams_met_a_loss_is_a_miss(rounds):
    assert has_fault(verdicts.check_resuming([outcome()], rounds), "without a seed")


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
def test_a_slow_leak_in_any_process_is_a_miss_and_so_is_a_short_life(kind):
    assert has_fault(verdicts.check_memory(histories(kind, mib_per_minute=0.3), SECONDS), f"the {kind} grew by 6.0 MiB")
    assert has_fault(verdicts.check_memory(histories(kind, files_per_minute=1), SECONDS), f"the {kind} gained")
    assert has_fault(verdicts.check_memory(histories(kind, seconds=600), SECONDS), f"no {kind} lived")


def test_a_rollback_is_a_miss_and_so_is_a_run_that_could_have_had_none(rounds):
    end = api.RolloutResult(revision="new", outcome="RolledBack", reason="CrashLoop", message="it crashed", time=0)
    assert has_fault(verdicts.check_recovery(rounds, watching_statuses(history=[end])), "rolled back: it crashed")
    assert has_fault(verdicts.check_recovery(rounds, watching_statuses(rollout=None)), "not in its watch window")


def test_a_passing_stall_is_a_miss(rounds):
    assert has_fault(
        verdicts.check_recovery(rounds, watching_statuses(), ["GatewayFailed: it cannot start"]),
        "warned of GatewayFailed",
    )


def test_every_component_must_be_killed_and_be_ready_again(rounds):
    assert has_fault(verdicts.check_recovery(rounds[:-1], watching_statuses()), "the API server was never killed")
    rounds[2].recovered_at = None
    assert has_fault(verdicts.check_recovery(rounds, watching_statuses()), "not Ready again")


def test_the_schedule_tries_every_kill_and_leaves_one_operator_long_enough_to_be_judged():
    num_rounds = 50
    scheduled = []
    for kill in kills.schedule(progress=lambda: len(scheduled) / num_rounds):
        scheduled.append(kill)
    assert len(scheduled) == num_rounds
    assert set(scheduled) == {kill for each in kills.KILLS_BY_COMPONENT.values() for kill in each}

    # An "x" is a round that can end the operator.
    timeline = "".join("x" if kill.component in (OPERATOR, API_SERVER) else "." for kill in scheduled)
    assert "." * round(verdicts.MIN_LIFETIME_SHARE * num_rounds) in timeline.strip(".")


def test_even_the_shortest_run_kills_each_component_once():
    assert [kill.component for kill in kills.schedule(progress=lambda: 1)] == list(COMPONENTS)
