"""Where a compiled kernel may run. One that fails gives way to slower code with the same figures.

Each kernel answers for itself: a compiler that cannot build one may well build another.
"""

import os
from typing import Any

from truetally.errors import warn

SWITCH = "TRUETALLY_TRITON"


class Kernel:
    """A kernel that `compiler` builds for a `job`, and the devices on which it has failed."""

    def __init__(self, compiler: str, job: str, advice: str = "") -> None:
        self._name, self._advice = f"{compiler}'s kernel for {job}", advice
        self.refused: set[Any] = set()

    def may_try(self, device: Any) -> bool:
        """Tell whether the kernel is worth launching on this device."""
        return device not in self.refused

    def refuse(self, device: Any, cause: object) -> None:
        """Keep the kernel off a device from now on, and say so once."""
        if device not in self.refused:
            self.refused.add(device)
            warn(
                f"{self._name} does not work on {device}, so slower operators give the same "
                f"figures ({str(cause).strip()[:300]}){self._advice}"
            )


class TritonKernel(Kernel):
    """One for CUDA devices, which the switch can also force or forbid."""

    def __init__(self, job: str) -> None:
        super().__init__("Triton", job, f". Set {SWITCH}=0 to choose them without this warning")

    def may_try(self, device: Any) -> bool:
        switch = os.environ.get(SWITCH, "")
        if switch not in ("", "0", "1"):
            raise ValueError(f"{SWITCH} is 0 for the plain body or 1 for Triton, not {switch!r}")
        return super().may_try(device) and (switch == "1" if switch else device.type == "cuda")


def is_forced() -> bool:
    """Tell whether the user has asked for Triton's kernels on trust."""
    return os.environ.get(SWITCH) == "1"
