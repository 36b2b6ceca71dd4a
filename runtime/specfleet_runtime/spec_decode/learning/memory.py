"""The most memory that learning takes."""

from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import max_level_rows
from specfleet_runtime.spec_decode.learning.session import NUM_TRIAL_SAMPLES
from specfleet_runtime.spec_decode.learning.trainer import SHARE_BY_LEVEL, batch_size

MAX_RESERVOIR_BYTES = 512 << 20
MAX_RESERVOIR_SAMPLES = 1 << 17
# Five float32 copies train: the weights, their gradients, two moments and their average. One more is scored. The
# drafter has one in BF16, and so has mixed precision.
DEVICE_BYTES_PER_WEIGHT = 6 * 4 + 2 * 2
HOST_BYTES_PER_WEIGHT = 8 * 2  # the three heads of a trial, and their bytes on the way to the server
FLOATS_PER_LOGIT = 6  # in a batch: the head's and the target's, their softmaxes, and gradients
ALLOCATOR_SLACK_BYTES = 256 << 20


def reservoir_capacity(target: TargetModel) -> int:
    """In samples."""
    num_samples = MAX_RESERVOIR_BYTES // _sample_bytes(target)
    return min(num_samples, MAX_RESERVOIR_SAMPLES)


def learning_bytes(config: RecurrentConfig, target: TargetModel) -> int:
    """In the memory that the KV cache is in. A GPU's host holds a little more."""
    device = target.model.load_config.kernels.device
    sample_bytes = _sample_bytes(target)
    # Beside the reservoir, a pass's rows are staged twice in float32, and a trial keeps a copy of its inputs.
    num_samples = reservoir_capacity(target) + 4 * target.limits.max_num_tokens + 4 * NUM_TRIAL_SAMPLES
    output_matrix_bytes = 4 * config.draft_vocab_size * config.hidden_size
    head_bytes = DEVICE_BYTES_PER_WEIGHT * config.num_weights + output_matrix_bytes
    if device.type == "cpu":
        head_bytes += HOST_BYTES_PER_WEIGHT * config.num_weights + 3 * output_matrix_bytes

    num_batch_rows = round(sum(SHARE_BY_LEVEL) * batch_size(device))
    batch_bytes = num_batch_rows * (4 * FLOATS_PER_LOGIT * config.draft_vocab_size + 16 * sample_bytes)
    sampler_bytes = 4 * max_level_rows(target) * target.model.logits_width
    return num_samples * sample_bytes + head_bytes + batch_bytes + sampler_bytes + ALLOCATOR_SLACK_BYTES


def _sample_bytes(target: TargetModel) -> int:
    return 2 * target.model.padded_hidden_size
