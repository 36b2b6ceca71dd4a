"""Compares the bytes that `specfleet plan` predicts with those of a model that was really loaded."""

from itertools import product

from roofline import loaded_bytes
from specfleet_runtime.kv_cache.spec import allocate_kv_cache, page_bytes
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


def assert_predicted_bytes_are_exact(folder, fp8, tp_size, pp_size):
    for tp_rank, pp_rank in product(range(tp_size), range(pp_size)):
        shard = Shard(tp_rank, tp_size, pp_rank, pp_size, LoneCommunicator())
        model = load(folder, fp8, threads=1, shard=shard)
        partition = PlannedModel(str(folder), weights="fp8" if fp8 else "checkpoint").partition(shard)
        assert partition.weight_bytes == loaded_bytes(model)
        for dtype in ("bf16", "fp8"):
            cache = allocate_kv_cache(model.load_config.kernels, model.kv_cache_specs(dtype), num_pages=1)
            assert page_bytes(partition.kv_cache_specs(dtype)) == sum(
                x.nbytes for x in vars(cache).values() if x is not None
            )
