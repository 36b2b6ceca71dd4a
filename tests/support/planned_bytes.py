"""Compares the bytes that `specfleet plan` predicts with those of a model that was really loaded."""

from itertools import product

from roofline import loaded_bytes
from specfleet_runtime.kv_cache.layout import CacheLayout
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.loading.config import Shard
from specfleet_runtime.sizing.planned_model import PlannedModel
from transformers_reference import load


class LoneCommunicator:
    """Stands in for the other ranks, since sizes do not depend on what they send."""

    shares_memory = True

    def gather(self, part, out):
        out.copy_(part[:, None])
        part.zero_()

    def receive(self, residual):
        residual.normal_()

    def send(self, residual):
        pass


def assert_predicted_bytes_are_exact(folder, fp8, tp_size, pp_size, weights="checkpoint"):
    for tp_rank, pp_rank in product(range(tp_size), range(pp_size)):
        shard = Shard(tp_rank, tp_size, pp_rank, pp_size, LoneCommunicator())
        planned = PlannedModel(str(folder), weights="fp8" if fp8 else weights)
        model = load(folder, threads=1, weight_format=planned.requested_format, shard=shard)
        partition = planned.partition(shard)
        assert partition.weight_bytes == loaded_bytes(model)
        for dtype in ("bf16", "fp8"):
            allocated = allocated_page_bytes(model.load_config.kernels, model.kv_cache_specs(dtype))
            assert page_bytes(partition.kv_cache_specs(dtype)) == allocated


def allocated_page_bytes(kernels, specs):
    """The bytes that the back end allocates for one page of the layers that store tokens."""
    storing = {index: spec for index, spec in enumerate(specs) if spec.page_bytes}
    return sum(tensor.nbytes for tensor in CacheStorage(kernels, storing, CacheLayout(), num_pages=1).page_tensors)
