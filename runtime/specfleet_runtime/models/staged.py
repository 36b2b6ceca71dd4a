"""Small inputs on their way from the host to the device."""

import torch


class Staged:
    """Named int32 arrays that are filled on the host and reach the device in one copy."""

    def __init__(self, device: torch.device, **sizes: int) -> None:
        padded = [-(-size // 4) * 4 for size in sizes.values()]  # Triton compiles anew for an unaligned pointer
        self._host = torch.zeros(sum(padded), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self.host = {name: part.numpy() for name, part in zip(sizes, self._host.split(padded), strict=True)}
        self.device = dict(zip(sizes, self._device.split(padded), strict=True))
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

    def wait(self) -> None:
        """Returns when the host's arrays may be written again."""
        if self._sent is not None:
            self._sent.synchronize()

    def send(self, unused: int = 0) -> None:
        """Copies all but the last `unused` words."""
        if self._sent is not None:
            end = len(self._host) - unused
            self._device[:end].copy_(self._host[:end], non_blocking=True)
            self._sent.record()
