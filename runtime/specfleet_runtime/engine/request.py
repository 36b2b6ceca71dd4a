"""The scheduler's state for one completion of one prompt."""

import time
from dataclasses import replace

from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.engine.fairness.queue import RequestGroup
from specfleet_runtime.engine.messages import AddRequest, CommitTokens
from specfleet_runtime.kv_cache.paged_request import PagedRequest
from specfleet_runtime.runner.scheduler_output import NewRequest


class Request(PagedRequest):
    """Its tokens, `page_table` and `num_computed_tokens` are in the base class."""

    can_displace = True  # whether others may be paused or preempted for it as soon as it arrives

    def __init__(self, command: AddRequest, group: RequestGroup, arrival_order: int) -> None:
        owner_ref_counts = (group.page_ref_counts, group.api_key.page_ref_counts)
        super().__init__([*command.prompt, *command.output_tokens], command.tenant, owner_ref_counts)
        self.command = command
        self.request_id = command.request_id
        self.num_initial_tokens = len(self.tokens)
        self.max_length = len(command.prompt) + command.max_tokens
        self.group = group
        self.api_key = group.api_key
        self.arrival_order = arrival_order
        self.arrival_time = time.monotonic()
        self.queue_seconds = 0.0
        self.is_sheddable = command.is_sheddable  # until it is first admitted

        self.is_prefilling = True  # It has had no token since it was last admitted.
        self.num_steps_in_flight = 0
        # These two are used only by a `DraftPoolRequest`.
        self.num_stale_steps = 0  # A rewind has made this many of its oldest steps in flight useless.
        self.draft_start = 0

        # The fairness policy reads these.
        self.admitted_step = -1
        self.blocked_step: int | None = None  # Since this step it has been first in its queue, and short of pages.
        self.was_blocked = False  # before its latest admission
        self._length_at_admission = 0
        self._max_stored_before_admission = 0

    @property
    def has_output(self) -> bool:
        """Whether this engine has generated any."""
        return len(self.tokens) > self.num_initial_tokens

    @property
    def is_paused(self) -> bool:
        return self in self.api_key.paused

    @property
    def is_awaiting_commit(self) -> bool:
        """Whether it has nothing to do until a `CommitTokens` arrives."""
        return False

    @property
    def needs_prompt_logits(self) -> bool:
        return self.command.sampling.prompt_logprobs is not None and not self.has_output

    @property
    def num_committed_tokens(self) -> int:
        """How many of its first tokens can never change."""
        return len(self.tokens)

    @property
    def num_tokens_to_prefill(self) -> int:
        """Does not count those that are scheduled already."""
        return len(self.tokens) - self.num_computed_tokens if self.is_prefilling else 0

    @property
    def num_tokens_since_admission(self) -> int:
        return len(self.tokens) - self._length_at_admission

    @property
    def has_progressed(self) -> bool:
        """Whether it is a page further than in any earlier admission, so that preempting it cannot undo everything."""
        return self.num_stored_tokens >= self._max_stored_before_admission + PAGE_SIZE

    @property
    def num_missing_pages(self) -> int:
        """It needs room for one more draft tree, even if every step in flight accepts a whole one."""
        length = len(self.tokens)
        if not self.num_tokens_to_prefill:
            length += self.num_steps_in_flight * MAX_SPAN_ROWS
        num_pages = cdiv(min(length, self.max_length) + MAX_SPAN_ROWS, PAGE_SIZE)
        return max(num_pages - len(self.page_table), 0)

    @property
    def num_shareable_pages(self) -> int:
        """Logits are not cached, so any token whose logits are needed is computed. That includes the last one."""
        if self.needs_prompt_logits:
            return 0
        return min(len(self.tokens) - 1, self.num_committed_tokens) // PAGE_SIZE

    def mark_admitted(self, step: int) -> None:
        self.admitted_step = step
        self.was_blocked = self.blocked_step is not None
        self.blocked_step = None
        self.is_sheddable = False
        self.is_prefilling = True
        self.queue_seconds = time.monotonic() - self.arrival_time
        self._length_at_admission = len(self.tokens)
        self._max_stored_before_admission = max(self._max_stored_before_admission, self.num_stored_tokens)

    def to_new_request(self) -> NewRequest:
        command = self.command
        sampling = command.sampling
        if not self.needs_prompt_logits:
            sampling = replace(sampling, prompt_logprobs=None)
        return NewRequest(
            request_id=self.request_id,
            prompt_tokens=command.prompt,
            output_tokens=tuple(self.tokens[len(command.prompt) :]),
            sampling=sampling,
            max_length=self.max_length,
            stop_tokens=command.stop_tokens,
            tenant=command.tenant,
            may_learn=command.may_learn,
        )


class DraftPoolRequest(Request):
    """Drafts for a text that another engine's model is writing, and stays a few tokens ahead of it.

    It never finishes by itself. A rewind overwrites draft tokens, so only pages of committed tokens are shared.
    """

    can_displace = False  # No client waits for it: its target model just goes on without drafts.

    def __init__(self, command: AddRequest, group: RequestGroup, arrival_order: int) -> None:
        super().__init__(command, group, arrival_order)
        self.draft_start = len(command.prompt)
        self._num_committed = len(command.prompt)
        self._lookahead = command.lookahead

    @property
    def num_committed_tokens(self) -> int:
        return self._num_committed

    @property
    def num_tokens_to_prefill(self) -> int:
        """A prefill ends by sampling a token, so after a pause it waits until the draft has room for one."""
        if len(self.tokens) >= self._wanted_length:
            return 0
        return super().num_tokens_to_prefill

    @property
    def is_awaiting_commit(self) -> bool:
        if self.num_tokens_to_prefill:
            return False
        num_tokens_in_flight = self.num_steps_in_flight - self.num_stale_steps  # A pool's step yields one token.
        return len(self.tokens) + num_tokens_in_flight >= self._wanted_length

    @property
    def _wanted_length(self) -> int:
        return min(self._num_committed + self._lookahead, self.max_length - 1)

    def commit(self, command: CommitTokens) -> bool:
        """Returns whether it had to rewind, because its draft was wrong or too short."""
        num_matched = 0
        for token, draft_token in zip(command.tokens, self.tokens[self._num_committed :], strict=False):
            if token != draft_token:
                break
            num_matched += 1

        num_kept = self._num_committed + num_matched
        self._num_committed += len(command.tokens)
        self._lookahead = command.lookahead
        if num_matched == len(command.tokens):
            return False

        # Its steps in flight stay useful only if they do nothing but prefill tokens that are kept.
        if not self.num_tokens_to_prefill or self.num_computed_tokens > num_kept:
            self.num_stale_steps = self.num_steps_in_flight
        self.tokens[num_kept:] = command.tokens[num_matched:]
        self.num_computed_tokens = min(self.num_computed_tokens, num_kept)
        self.is_prefilling = True
        self.draft_start = self._num_committed
        return True
