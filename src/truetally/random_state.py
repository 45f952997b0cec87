"""Keeps work of ours from changing the random numbers that a training draws."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class RandomState(NamedTuple):
    """The generators that a step may draw from, and training after it."""

    device: torch.device
    python: Any
    numpy: Any
    tensors: list[Tensor]

    @classmethod
    def of(cls, device: torch.device) -> "RandomState":
        tensors = [torch.get_rng_state()]
        if device.type != "cpu":
            tensors.append(torch.get_device_module(device).get_rng_state(device))
        return cls(device, random.getstate(), np.random.get_state(), tensors)

    def restore(self) -> bool:
        """Set the generators back, and return whether any had moved."""
        now = self.of(self.device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.tensors[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.tensors[1], self.device)
        is_still = all(map(np.array_equal, now.numpy, self.numpy)) and now.python == self.python
        return not (is_still and all(map(torch.equal, now.tensors, self.tensors)))
