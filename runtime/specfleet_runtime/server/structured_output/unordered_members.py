"""Grammar rules for the members of an object, which may come in any order, each at most once.

The rules are parametric: llguidance gives a rule a 64-bit argument, and conditions on its bits. One bit records that
a member has been written. Past 64 members the bits run out. Then the optional members that got none may be repeated,
and the required members that got none keep their order among themselves, which takes only a counter.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

ARGUMENT_BITS = 64
ADDED_TOKEN = re.compile(r"<\[\d+\]>")
# Only this many unlisted members may come while a required one is missing. The object cannot close, so a model that
# does not know the missing name would otherwise invent members for ever.
MAX_EARLY_EXTRAS = 2


@dataclass(frozen=True)
class ObjectMember:
    key: str  # This is a Lark terminal, unless it holds an added token.
    value: str  # This is a Lark expression for all that follows the key.
    required: bool = False


@dataclass(frozen=True)
class CountRange:
    """How many items or members there may be."""

    min_count: int = 0
    max_count: int | None = None

    def has_room_for(self, count: int) -> bool:
        return self.max_count is None or count <= self.max_count


ANY_COUNT = CountRange()


def unordered_member_rules(
    name: str,
    members: Sequence[ObjectMember],
    separator: str,
    end: str,
    extra: Sequence[str] = (),
    count: CountRange = ANY_COUNT,
) -> list[str]:
    """Returns the lines that define the rule `name`: the members with `separator` between them, and then `end`.

    `extra` are expressions for members that may come any number of times. The names of helper rules start with `name`.
    """
    end = end or '""'
    required = [member for member in members if member.required]
    optional = [member for member in members if not member.required]
    if count.max_count == len(required):
        optional = []
        extra = ()
    if required or optional:
        return _ParametricRules(name, required, optional, extra, count).lines(separator, end)
    if extra:
        free = f"{name}_free"
        return [f"{name}: {separated(free, separator, count)} {end}", f"{free}: {' | '.join(extra)}"]
    return [f"{name}: {end}"]


def separated(item: str, separator: str, count: CountRange) -> str:
    """Returns an expression for `count` items with `separator` between them. There must be room for one."""
    items = item
    if count.max_count != 1:
        min_repeats = max(count.min_count - 1, 0)
        max_repeats = "" if count.max_count is None else count.max_count - 1
        items += f" ({separator} {item}){{{min_repeats},{max_repeats}}}"
    return items if count.min_count else f"({items})?"


class _ParametricRules:
    """From its lowest bit up, a rule's argument holds a bit for each tracked member, the position among the required
    members that got no bit, and two counts.

    The first count is of unlisted members that came while a required one was missing. The second is of optional
    members only, so that they cannot take the room that a required one needs.

    `NAME_one` matches one member and records it in the argument. `NAME_next` then either ends the object, or matches a
    separator and returns to `NAME_one`. `NAME_free` matches the members that nothing tracks.
    """

    def __init__(
        self,
        name: str,
        required: list[ObjectMember],
        optional: list[ObjectMember],
        extra: Sequence[str],
        count: CountRange,
    ) -> None:
        self._name = name
        self._min_optional = max(count.min_count - len(required), 0)
        self._max_optional = None if count.max_count is None else count.max_count - len(required)
        count_width = max(self._min_optional, self._max_optional or 0).bit_length()
        early_width = MAX_EARLY_EXTRAS.bit_length() if required and extra else 0

        counts_start = ARGUMENT_BITS - count_width - early_width
        position_width = len(required).bit_length() if len(required) > counts_start else 0
        num_member_bits = counts_start - position_width
        self._position_bits = f"[{num_member_bits}:{counts_start}]"
        self._early_count_bits = f"[{counts_start}:{counts_start + early_width}]" if early_width else ""
        self._count_bits = f"[{ARGUMENT_BITS - count_width}:{ARGUMENT_BITS}]" if count_width else ""

        self._required = required[:num_member_bits]
        self._ordered_required = required[num_member_bits:]
        self._optional = optional[: num_member_bits - len(self._required)]
        self._untracked = optional[len(self._optional) :]
        self._extra = () if self._early_count_bits else extra
        self._limited_extra = extra if self._early_count_bits else ()

    def lines(self, separator: str, end: str) -> list[str]:
        name = self._name
        repeatable = bool(self._untracked or self._extra)
        lines = self._free_lines() if repeatable else []
        choices = self._choices()
        has_enough = f"ge({self._count_bits}, {self._min_optional})" if self._min_optional else ""
        ending = _with_condition(end, _all_of(*self._all_required_written(), has_enough))
        start = [f"{name}_one::0"]
        if not (self._required or self._min_optional):
            start.append(end)
        loop = ""

        if self._count_bits:
            # The condition always holds. llguidance would inline a rule that had none, and lose the increment.
            lines.append(f"{name}_count::_: {name}_next::incr({self._count_bits}) %if ge({self._count_bits}, 0)")
        if repeatable and self._count_bits:
            choices.append(_with_condition(f"{name}_free {name}_count::_", self._has_room()))
        elif repeatable:
            # A loop is left-recursive, so the parser's work does not grow with the number of members written.
            start.append(f"{name}_free {name}_next::0")
            lines.append(f"{name}_loop: ({separator} {name}_free)*")
            loop = f"{name}_loop "
        if self._limited_extra:
            choices.append(f"{name}_extra::_")
            lines += self._limited_extra_lines()

        is_unbounded = bool(self._limited_extra or (repeatable and self._count_bits))
        continuation = _with_condition(f"{separator} {name}_one::_", self._has_choice(is_unbounded))
        return [
            f"{name}: {' | '.join(start)}",
            f"{name}_one::_: {' | '.join(choices)}",
            f"{name}_next::_: {loop}{ending} | {loop}{continuation}",
            *lines,
        ]

    def _choices(self) -> list[str]:
        following = f"{self._name}_next"
        choices = []
        for bit, member in enumerate([*self._required, *self._optional]):
            counted = bool(self._count_bits) and not member.required
            rule = f"{self._name}_count" if counted else following
            condition = _all_of(f"bit_clear({bit})", counted and self._has_room())
            choices.append(_with_condition(f"{member.key} {member.value} {rule}::set_bit({bit})", condition))
        for index, member in enumerate(self._ordered_required):
            expression = f"{member.key} {member.value} {following}::incr({self._position_bits})"
            choices.append(_with_condition(expression, f"eq({self._position_bits}, {index})"))
        return choices

    def _limited_extra_lines(self) -> list[str]:
        name = self._name
        following = f"{name}_count" if self._count_bits else f"{name}_next"
        complete = _all_of(*self._all_required_written())
        is_early = _all_of(f"not({complete})", f"lt({self._early_count_bits}, {MAX_EARLY_EXTRAS})", self._has_room())
        early = _with_condition(f"{name}_other {following}::incr({self._early_count_bits})", is_early)
        late = _with_condition(f"{name}_other {following}::_", _all_of(complete, self._has_room()))
        return [f"{name}_extra::_: {early} | {late}", f"{name}_other: {' | '.join(self._limited_extra)}"]

    def _free_lines(self) -> list[str]:
        """Keys with the same value share a terminal, which costs the parser one item however many there are."""
        keys_by_value: dict[str, list[str]] = {}
        for member in self._untracked:
            keys_by_value.setdefault(member.value, []).append(member.key)
        lines = []
        choices = list(self._extra)
        for index, (value, keys) in enumerate(keys_by_value.items()):
            has_added_token = any(ADDED_TOKEN.search(key) for key in keys)
            name = f"{self._name}_keys{index}" if has_added_token else f"{self._name.upper()}_KEYS{index}"
            lines.append(f"{name}: {' | '.join(keys)}")
            choices.append(f"{name} {value}")
        return [*lines, f"{self._name}_free: {' | '.join(choices)}"]

    def _all_required_written(self) -> list[str]:
        """The conditions that every required member has been written."""
        conditions = [f"is_ones([0:{len(self._required)}])"] if self._required else []
        if self._ordered_required:
            conditions.append(f"eq({self._position_bits}, {len(self._ordered_required)})")
        return conditions

    def _has_room(self) -> str:
        return "" if self._max_optional is None else f"lt({self._count_bits}, {self._max_optional})"

    def _has_choice(self, is_unbounded: bool) -> str:
        """The condition that some member may still come. Without it a separator could lead to a dead end."""
        conditions = [f"not({_all_of(*self._all_required_written())})"] if self._required else []
        if is_unbounded:
            conditions.append(self._has_room() or "true")
        elif self._optional:
            first = len(self._required)
            conditions.append(_all_of(f"not(is_ones([{first}:{first + len(self._optional)}]))", self._has_room()))
        return conditions[0] if len(conditions) == 1 else f"or({', '.join(conditions)})"


def _all_of(*conditions: object) -> str:
    """Joins the conditions that are given, and skips the false and empty ones."""
    joined = ""
    for condition in filter(None, conditions):
        joined = f"and({joined}, {condition})" if joined else str(condition)
    return joined


def _with_condition(expression: str, condition: str) -> str:
    return f"{expression} %if {condition}" if condition else expression
