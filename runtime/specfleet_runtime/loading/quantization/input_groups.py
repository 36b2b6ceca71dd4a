"""Works out which stored scale each of a rank's inputs has, once they have been cut and padded.

The kernels take one scale for each run of columns. A cut between ranks, a padded head or GPTQ's act-order can leave
inputs of two stored groups in one run.
"""

import torch
from torch import Tensor

from specfleet_runtime.loading.weight_spec import INPUT_AXIS, MatrixSpec

PADDING = -1  # stands for the input, or the group, of a column that is padding


def local_inputs(spec: MatrixSpec) -> Tensor:
    """The stored input in each column of a rank's slice."""
    numbered_from_one = torch.arange(1, spec.num_inputs + 1)[None]  # Padding is zeros.
    return spec.slice_axis(numbered_from_one, INPUT_AXIS)[0] - 1


def groups_of(inputs: Tensor, stored_groups: Tensor) -> Tensor:
    """`stored_groups` has the group of each stored input."""
    return stored_groups[inputs].masked_fill(inputs == PADDING, PADDING)


def group_of_each_run(column_groups: Tensor, run_length: int) -> Tensor | None:
    """The one group in each run of columns, or None if some run has two. A run of padding counts as group 0."""
    num_missing = -len(column_groups) % run_length
    runs = torch.nn.functional.pad(column_groups, (0, num_missing), value=PADDING).view(-1, run_length)
    run_groups = runs.amax(1)
    is_of_another_group = (runs != run_groups[:, None]) & (runs != PADDING)
    return None if is_of_another_group.any() else run_groups.clamp(min=0)


def sort_by_group(column_groups: Tensor, run_length: int, width: int) -> Tensor:
    """An order of `width` columns in which each group fills whole runs, with `PADDING` in the gaps."""
    columns = column_groups.argsort(stable=True)
    columns = columns[column_groups[columns] != PADDING]
    sizes = column_groups[columns].unique_consecutive(return_counts=True)[1]
    gaps = -sizes % run_length
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(sizes)

    order = torch.full((width,), PADDING)
    order[torch.arange(len(columns)) + shifts] = columns
    return order


def sorted_width(column_groups: Tensor, run_length: int) -> int:
    """The columns that `sort_by_group` needs."""
    sizes = column_groups[column_groups != PADDING].bincount()
    return int((sizes + -sizes % run_length).sum())
