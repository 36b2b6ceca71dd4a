"""The flags, holds and clock of `status.rollout`.

Status stores six flags beside the rollout's phase. Within `decide`, only this module reads or writes them, and the rest
uses the names that it gives to their combinations:

    paused, forced                      UserControl
    unchecked, probing                  TrafficSource
    breach_accepted, lockout_accepted   what a user accepted by asking for a promotion

A hold is the reason why a rollout cannot advance. It ends by itself when its cause does, unless the phase is Paused.
"""

from enum import Enum, auto

from specfleet_api.resource import Spec
from specfleet_api.status import Phase, RolloutProgress

# The reasons of the holds that other modules tell apart.
MODEL_NAME_IN_USE = "ModelNameInUse"
PROTOCOL_IN_USE = "ProtocolInUse"
API_KEY_IN_USE = "ApiKeyInUse"
GOLDEN_NOT_RUN = "GoldenNotRun"
METRICS_UNAVAILABLE = "MetricsUnavailable"
POOL_UNAVAILABLE = "PoolUnavailable"
MIRROR_UNAVAILABLE = "MirrorUnavailable"
CLIENT_HOLDS = (MODEL_NAME_IN_USE, PROTOCOL_IN_USE, API_KEY_IN_USE)

NODE_LOSS_SECONDS = 90.0  # Kubernetes has made the pods of a dead node unready within this time.
DEFAULT_STEPS = (10, 50, 100)  # Behind a gateway, a step of 0 comes before these.


class UserControl(Enum):
    NONE = auto()
    PAUSED = auto()  # The canary stays at its step, and is still analysed.
    PROMOTE = auto()  # The canary skips its steps and holds, and is promoted once it has a ready pod.


class TrafficSource(Enum):
    GOLDEN_CHECK = auto()  # The canary gets no other requests until it has passed the golden check.
    SYNTHETIC = auto()  # No client has reached the canary, so a Job sends it the prompts of `rollout.probes`.
    CLIENTS = auto()


def rollout_steps(spec: Spec, progress: RolloutProgress) -> list[int]:
    if spec.rollout.steps:
        return spec.rollout.steps
    return [0, *DEFAULT_STEPS] if progress.began_mirrored else [*DEFAULT_STEPS]


def step_weight(spec: Spec, progress: RolloutProgress) -> int:
    """The canary's percentage of the traffic. An edit may have shortened the steps."""
    steps = rollout_steps(spec, progress)
    return steps[min(progress.step, len(steps) - 1)]


def is_at_mirror_step(spec: Spec, progress: RolloutProgress) -> bool:
    """Whether the revision is a canary at a step of 0, so that no client may be answered by it."""
    return progress.phase != "Watching" and step_weight(spec, progress) == 0


def user_control(progress: RolloutProgress) -> UserControl:
    if progress.forced:
        return UserControl.PROMOTE
    return UserControl.PAUSED if progress.paused else UserControl.NONE


def set_user_control(progress: RolloutProgress, control: UserControl) -> None:
    progress.paused = control is UserControl.PAUSED
    progress.forced = control is UserControl.PROMOTE

    # What a promotion accepted stays accepted after it has happened. Only a pause withdraws it.
    if control is UserControl.PROMOTE:
        progress.lockout_accepted = True
        if progress.phase == "Paused":
            progress.breach_accepted = True
    elif control is UserControl.PAUSED:
        progress.lockout_accepted = False
        progress.breach_accepted = False


def is_breach_accepted(progress: RolloutProgress) -> bool:
    """Whether a user promoted the revision while a breach had it paused."""
    return progress.breach_accepted


def is_lockout_accepted(progress: RolloutProgress) -> bool:
    """Whether a user promoted the revision, and so accepted that it may drop an API key or a model name."""
    return progress.lockout_accepted


def traffic_source(progress: RolloutProgress) -> TrafficSource:
    if progress.unchecked:
        return TrafficSource.GOLDEN_CHECK
    return TrafficSource.SYNTHETIC if progress.probing else TrafficSource.CLIENTS


def set_traffic_source(progress: RolloutProgress, source: TrafficSource) -> None:
    progress.unchecked = source is TrafficSource.GOLDEN_CHECK
    progress.probing = source is TrafficSource.SYNTHETIC


def is_paused_by_user(progress: RolloutProgress) -> bool:
    return user_control(progress) is UserControl.PAUSED


def awaits_golden_check(progress: RolloutProgress) -> bool:
    return traffic_source(progress) is TrafficSource.GOLDEN_CHECK


def gets_synthetic_traffic(progress: RolloutProgress) -> bool:
    return traffic_source(progress) is TrafficSource.SYNTHETIC


def is_held_for(progress: RolloutProgress, *reasons: str) -> bool:
    return progress.hold is not None and progress.hold.reason in reasons


def is_out_of_traffic(progress: RolloutProgress) -> bool:
    """Whether a hold has taken the canary out of the Service. Under other holds it keeps its share."""
    if progress.phase == "Watching":
        return False
    return progress.phase == "Paused" or is_held_for(progress, *CLIENT_HOLDS, GOLDEN_NOT_RUN, METRICS_UNAVAILABLE)


def can_recreate_canary(spec: Spec) -> bool:
    """Whether a held canary that has lost its pods may get new ones without a retry from a user.

    With `maxUnavailable`, new canary pods take the place of stable ones. Creating them again and again would take
    stable's capacity away each time.
    """
    return spec.rollout.max_unavailable == 0


def may_have_lost_node(progress: RolloutProgress, now: float) -> bool:
    """Whether the canary fell silent so recently that a dead node could explain it. That is allowed once in a step."""
    return progress.silent_since is not None and now - progress.silent_since < NODE_LOSS_SECONDS


def enter_phase(progress: RolloutProgress, phase: Phase, now: float) -> None:
    """Restarts the phase's clock, even if the phase stays the same. A stopped clock stays stopped, at zero."""
    progress.phase = phase
    progress.since = now
    if progress.stopped_at is not None:
        progress.stopped_at = now


def update_clock(progress: RolloutProgress, now: float) -> None:
    """A hold or a pause stops the phase's clock, which times both the step and the progress deadline."""
    should_stop = progress.phase != "Watching" and (progress.hold or is_paused_by_user(progress))
    if should_stop:
        progress.stopped_at = progress.stopped_at or now
    elif progress.stopped_at is not None:
        progress.since = progress.since + now - progress.stopped_at
        progress.stopped_at = None


def is_past_deadline(progress: RolloutProgress, spec: Spec, now: float) -> bool:
    """Whether the rollout has waited longer than `progressDeadline` for its next pod."""
    if progress.phase != "Waiting" or progress.stopped_at is not None:
        return False
    return now - progress.since >= spec.rollout.progress_deadline
