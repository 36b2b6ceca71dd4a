"""What a device can do: vendors' figures, and the share of them that we assume kernels reach."""

from dataclasses import dataclass
from typing import NamedTuple

BANDWIDTH_SHARE, COMPUTE_SHARE, LINK_SHARE = 0.85, 0.6, 0.75
RESERVED = 3 << 29  # for the driver, CUDA's context, NCCL, and the layers' buffers
LAUNCH = 2e-6  # seconds that a kernel adds to a CUDA graph
NVLINK_LATENCY, PCIE_LATENCY, NETWORK_LATENCY = 10e-6, 25e-6, 50e-6


@dataclass(frozen=True)
class Link:
    bandwidth: float  # bytes a second, one way
    latency: float

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


@dataclass(frozen=True)
class Device:
    """Rates are those that are reached, not peaks."""

    name: str
    memory: int
    bandwidth: float  # bytes a second
    flops: float  # in BF16, to which FP8 weights are widened
    launch: float
    link: Link  # to the other ranks of its pod
    network: Link  # to the next stage


class Card(NamedTuple):
    mebibytes: int  # as nvidia-smi shows them
    gigabytes_a_second: float
    teraflops: float  # dense BF16
    link: float  # GB/s one way; up to 64 is PCIe


CARDS = {
    "h100": Card(81559, 3350, 989, 450),
    "h100-pcie": Card(81559, 2000, 756, 64),
    "h200": Card(143771, 4800, 989, 450),
    "b200": Card(183359, 8000, 2250, 900),
    "a100-80gb": Card(81920, 2039, 312, 300),
    "a100-40gb": Card(40960, 1555, 312, 300),
    "l40s": Card(46068, 864, 362, 32),
    "l4": Card(23034, 300, 121, 32),
}


def device(name: str, card: Card, gigabits: float = 100) -> Device:
    link = Link(card.link * 1e9 * LINK_SHARE, NVLINK_LATENCY if card.link > 64 else PCIE_LATENCY)
    rates = card.gigabytes_a_second * 1e9 * BANDWIDTH_SHARE, card.teraflops * 1e12 * COMPUTE_SHARE
    return Device(
        name, card.mebibytes << 20, *rates, LAUNCH, link, Link(gigabits / 8 * 1e9 * LINK_SHARE, NETWORK_LATENCY)
    )
