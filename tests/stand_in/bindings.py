"""What a CUDA build of torch gives to `torch.cuda`, whose own functions then run unchanged."""

import ctypes
from types import SimpleNamespace

import torch

CARD = SimpleNamespace(
    name="Stand-in", major=8, minor=0, total_memory=16 << 30, multi_processor_count=4
)


def _device(device):
    return torch.device("cuda", torch.cuda._get_device_index(device, optional=True))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **(identity or {"device": _device(device)}))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, *_, **__):
        return torch.Event("cuda", enable_timing=enable_timing)  # `elapsed_time` takes no subclass


def by_module(state):
    """Return the names to set in each of torch's modules."""

    def returning(value):
        return lambda *_, **__: value

    def current_stream(index):
        stream = torch.accelerator.current_stream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def exchange_device(index):
        previous = torch.accelerator.current_device_index()
        torch.accelerator.set_device_index(index)
        return previous if index >= 0 else -1

    def memory_stats(index):
        counts = {"all": {"current": state.allocated, "peak": state.peak}}
        return {"allocated_bytes": counts, "reserved_bytes": counts}

    extension = {
        "_cuda_getDeviceCount": returning(state.devices),
        "_cuda_getDevice": lambda: torch.accelerator.current_device_index(),
        "_cuda_setDevice": lambda index: torch.accelerator.set_device_index(index),
        "_cuda_getCurrentStream": current_stream,
        "_cuda_getCurrentRawStream": returning(0),
        "_cuda_getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "_cuda_setStream": lambda **identity: torch.accelerator.set_stream(Stream(**identity)),
        "_cuda_synchronize": lambda: torch.accelerator.current_stream().synchronize(),
        "_cuda_set_sync_debug_mode": lambda mode: setattr(state, "refuses_waits", mode == 2),
        "_cuda_get_sync_debug_mode": lambda: 2 * state.refuses_waits,
        "_cuda_emptyCache": returning(None),
        "_cuda_memoryStats": memory_stats,
        "_cuda_resetPeakMemoryStats": lambda index: setattr(state, "peak", state.allocated),
    }
    cuda = {
        "_initialized": True,
        "_cached_device_count": state.devices,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda index: exchange_device(index),
        "_get_device_properties": returning(CARD),
        # Only for show: random operators draw from the CPU's generator.
        "default_generators": tuple(torch.Generator() for _ in range(state.devices)),
        "Stream": Stream,
        "Event": Event,
    }
    return {
        torch._C: extension,
        torch.cuda: cuda,
        torch.cuda.graphs: {"_cuda_isCurrentStreamCapturing": returning(False)},
        torch.backends.cuda: {"is_built": returning(True)},
    }


def extend_storages(device):
    """Let a storage be made and resized on the device, as loading, copying and FSDP need."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def make(cls, *size, **options):
        place = torch.device(options.get("device") or "cpu")
        if place.type != "cuda":
            return new(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, device=place).untyped_storage()

    def resize_(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        device.resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(make), resize_
