"""The Triton back end on a device that is apart from the host and computes nothing: torch's `meta` device.

In the interpreter the host and the device are one, so a tensor that was left on the host works there, and stops a GPU.
Here the real launchers run with Hopper's settings, and whatever CUDA would refuse is an `AssertionError`.
"""

import contextlib
import itertools
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specfleet_kernels.gpu.attention.paged import PagedAttention
from specfleet_kernels.gpu.backend import TritonKernels
from specfleet_kernels.gpu.launcher import TritonLauncher
from specfleet_kernels.gpu.toolchain import HOPPER
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.startup import build, resource_limits

META = torch.device("meta")
GPU_BYTES = 80 << 30
aten = torch.ops.aten
COPIES = (aten.copy_.default, aten._to_copy.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default)
# A kernel reads any other tensor as contiguous, since it is not given the strides.
STRIDED_ARGUMENTS = {
    "_paged_attention_kernel": {"key_cache", "value_cache", "kv_scales", "rotary_keys", "gates"},
    "_rope_and_cache_kernel": {"key_cache", "value_cache", "kv_scales"},
    "_copy_slots_kernel": {"key_cache", "value_cache", "kv_scales"},
    "_latent_rope_and_cache_kernel": {"queries", "latents", "rotary_keys", "scales"},
    "_copy_latent_slots_kernel": {"latents", "rotary_keys", "scales"},
    "_head_linear_kernel": {"x"},
    "_convolve_kernel": {"pages"},
    "_delta_rule_kernel": {"pages"},
    "_norm_and_log_kernel": {"pages"},
}


class DryKernels(TritonKernels):
    """Use it within `running()`. Whatever the host reads back from it is all ones."""

    def __init__(self):
        self.device = META
        self.launcher = _CheckingLauncher(META, HOPPER)
        self.paged_attention = PagedAttention(self.launcher, META)
        self.needs_self_check = False
        self.multiplies_fp8 = True
        self.num_captures = 0
        self._rules = _CudaRules()

    def capture(self, launch):
        """Like a real capture it calls `launch` twice, and only the first time may prepare anything."""
        self.num_captures += 1
        launch_graph = super().capture(launch)
        launch_graph()
        with mock.patch.object(self._rules, "is_capturing", True):
            launch_graph()
        return lambda: None

    @contextlib.contextmanager
    def counting_bytes(self):
        """Yields a list that gets the size of each new tensor on the device."""
        with mock.patch.object(self._rules, "allocated_bytes", []) as sizes:
            yield sizes

    @contextlib.contextmanager
    def running(self):
        get_device_module = torch.get_device_module
        with (
            mock.patch.object(torch, "get_device_module", lambda device: get_device_module("cpu")),
            mock.patch.object(Tensor, "pin_memory", Tensor.clone),
            mock.patch.object(Tensor, "tolist", lambda tensor: tensor.cpu().numpy().tolist()),
            mock.patch.object(StagingBuffer, "warm"),
            mock.patch.object(build, "_smallest_gpu_bytes", return_value=GPU_BYTES),
            mock.patch.object(resource_limits, "free_memory", return_value=GPU_BYTES),
            self._rules,
        ):
            yield


class _CheckingLauncher(TritonLauncher):
    def __init__(self, device, arch):
        super().__init__(device, arch)
        self.kernel_names = set()

    def run_kernel(self, kernel, grid, args, options):
        kernel_name = kernel.fn.__name__
        self.kernel_names.add(kernel_name)
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        if kernel_name == "_linear_kernel":
            _check_product_keeps_its_input(arguments)
        for name, value in arguments.items():
            for tensor in _tensors_in(value):
                assert tensor.is_meta, f"{name} of {kernel_name} is on the host."
                is_readable = tensor.is_contiguous() or name in STRIDED_ARGUMENTS.get(kernel_name, ())
                assert is_readable, f"{name} of {kernel_name} is not contiguous."


def _check_product_keeps_its_input(arguments):
    """One program's output would race with another's input, which a model with a single tile does not show."""
    inputs = [arguments["x"], arguments["square_sums"]] if arguments["completes_norm"] else [arguments["x"]]
    outputs = [arguments["gated_out" if arguments["gated"] else "out"]]
    if arguments["fills_norm"]:
        outputs += arguments["norm"][1:]
    for source, target in itertools.product(inputs, outputs):
        assert source.untyped_storage() is not target.untyped_storage(), "A product writes over its input."


class _CudaRules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.is_capturing = False
        self.allocated_bytes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors_in((args, kwargs))
        on_device = [tensor for tensor in tensors if tensor.is_meta]
        on_host = [tensor for tensor in tensors if not tensor.is_meta and tensor.dim() > 0]
        if self.is_capturing and not operation.is_view:
            assert not on_host, f"{operation} uses the host's memory in a capture."
            assert operation._schema.is_mutable, f"{operation} allocates or waits in a capture."
        if on_device and on_host:
            is_allowed = operation in COPIES or (operation in TAKE_HOST_INDICES and args[0].is_meta)
            assert is_allowed, f"{operation} has tensors on the host and on the device."

        if on_device and operation is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if on_device and operation is aten._to_copy.default and kwargs.get("device", META) != META:
            return torch.ones(args[0].shape).to(kwargs.get("dtype") or args[0].dtype)
        if on_device and operation is aten.copy_.default and not args[0].is_meta:
            return args[0].fill_(1)

        result = operation(*args, **kwargs)
        if not (operation.is_view or operation._schema.is_mutable):
            self.allocated_bytes += [tensor.nbytes for tensor in _tensors_in(result) if tensor.is_meta]
        return result


def _tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
