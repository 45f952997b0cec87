"""Stand-ins that let a machine without a GPU run the code paths for one, and a clock to set."""

import pytest
import torch

needs_fsdp_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on a CPU"
)

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_SIZED_BY_DATA = {"nonzero", "masked_select", "unique", "bincount"}


class Remote(torch.Tensor):
    """Claims not to be on the CPU, and refuses to be read except through `.cpu()`, which counts."""

    is_cpu = False
    transfers = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in _READS | _SIZED_BY_DATA, f"{name} would wait for the device"
        if name == "cpu":
            Remote.transfers += 1
            with torch._C.DisableTorchFunctionSubclass():
                return args[0].as_subclass(torch.Tensor)
        return super().__torch_function__(function, types, args, kwargs or {})


def remote(data, dtype=None):
    return torch.as_tensor(data, dtype=dtype).clone().as_subclass(Remote)


def on_cpu(data, dtype=None):
    return torch.as_tensor(data, dtype=dtype).clone()


class Clock:
    """Stands still until `now` is set."""

    now = 0.0

    def __call__(self):
        return self.now
