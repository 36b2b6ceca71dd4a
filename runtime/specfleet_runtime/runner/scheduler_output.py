"""What the scheduler asks of the runner in one step, and what it gets back.

These types hold no tensors. They are frozen, because the scheduler goes on to later steps while this one runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from specfleet_runtime.sampling.params import Logprob, SamplingParams
from specfleet_runtime.sequence import FinishReason


@dataclass(frozen=True)
class NewRequest:
    """A request that joins the running batch, for the first time or after it was paused or preempted."""

    request_id: int
    prompt_tokens: tuple[int, ...]
    output_tokens: tuple[int, ...]  # those that it had generated before it left the batch
    sampling: SamplingParams
    max_length: int  # of the prompt and the output together
    stop_tokens: frozenset[int]
    tenant: str
    may_learn: bool = True


class StateCopy(NamedTuple):
    """Both are state pages."""

    source: int
    target: int


class StateSnapshot(NamedTuple):
    """Copy a sequence's recurrent state after the forward pass that takes it up to `position`, the edge of a page."""

    position: int
    copies: tuple[StateCopy, ...]


class WindowAttachment(NamedTuple):
    token_page: int
    window_pages: tuple[int, ...]  # one for each group


class StateAttachment(NamedTuple):
    token_pages: tuple[int, ...]  # A pass that writes to one of these uses this state.
    state_pages: tuple[int, ...]


class PageUpdates(NamedTuple):
    """What has changed among a hybrid model's window and state pages. `kv_cache/layout.py` explains them."""

    window_attachments: tuple[WindowAttachment, ...] = ()
    state_attachments: tuple[StateAttachment, ...] = ()
    state_restores: tuple[StateCopy, ...] = ()  # from cached snapshots


@dataclass(frozen=True)
class ScheduledPrefill:
    """Compute the tokens from `start` up to `end`. If they are the sequence's last, sample the next one."""

    request_id: int
    page_table: tuple[int, ...]
    start: int
    end: int
    num_logits: int  # how many of the chunk's last tokens need logits
    snapshot: StateSnapshot | None = None  # at `end`


class ScheduledDecode(NamedTuple):
    """Compute the last token and a draft tree, unless the sequence has ended since this was scheduled."""

    request_id: int
    page_table: tuple[int, ...]
    snapshot: StateSnapshot | None = None  # It is taken only if this step turns out to reach it.


class PageCopy(NamedTuple):
    page: int  # in the KV cache
    host_page: int  # in the swap pool


@dataclass(frozen=True)
class SchedulerOutput:
    # Requests that have left the batch. They are released first, since one may come back in `new_requests`.
    released_ids: tuple[int, ...]
    new_pages: tuple[int, ...]  # allocated since the last step, so whatever they held is about to be overwritten
    swap_out: tuple[PageCopy, ...]
    swap_in: tuple[PageCopy, ...]
    new_requests: tuple[NewRequest, ...]
    decodes: tuple[ScheduledDecode, ...]
    prefills: tuple[ScheduledPrefill, ...]
    max_draft_tokens: int  # over the whole batch
    k: int  # the limit on a draft tree's depth
    min_acceptance: float  # Below this acceptance rate, drafters that run a model propose only one token.
    max_step_seconds: float
    page_updates: PageUpdates | None = None

    @property
    def scheduled(self) -> tuple[ScheduledDecode | ScheduledPrefill, ...]:
        return (*self.decodes, *self.prefills)


class StepOutput(NamedTuple):
    """What a step did for one request."""

    tokens: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()  # They all come with the first output token.
    num_stored_tokens: int = 0  # whose keys and values are in place, for the target model and every drafter
    drafter_lag: int = 0  # The target model has stored this many more.
    snapshot_position: int = 0  # that of the `StateSnapshot` which the step took, if it took one


# By request id. A decode has no entry if its sequence had already ended, or had to wait for a grammar mask.
ModelRunnerOutput = dict[int, StepOutput]
