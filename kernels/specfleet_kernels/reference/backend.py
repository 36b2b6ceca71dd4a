"""The back end that gathers the groups of operations."""

from collections.abc import Callable

import torch

from specfleet_kernels.reference.attention import AttentionOps
from specfleet_kernels.reference.gated_delta import GatedDeltaOps
from specfleet_kernels.reference.kv_cache import KVCacheOps
from specfleet_kernels.reference.latent import LatentOps
from specfleet_kernels.reference.matmul import MatmulOps
from specfleet_kernels.reference.routing import RoutingOps
from specfleet_kernels.reference.sampling import SamplingOps


class ReferenceKernels(MatmulOps, RoutingOps, KVCacheOps, AttentionOps, LatentOps, GatedDeltaOps, SamplingOps):
    device = torch.device("cpu")
    needs_self_check = False
    multiplies_fp8 = False

    def run_torch_op(self, function: Callable[[], object]) -> None:
        function()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def padded_size(self, count: int) -> int:
        return count

    def disable_dependent_launch(self) -> bool:
        return False
