"""`measure` and `quantize`: check the tensor, plan its cast, and hand its pieces to a kernel."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truetally.errors import reraise_interruption, warn
from truetally.kernels import map_in_threads
from truetally.numerics import pieces, records, reference
from truetally.numerics.casts import Cast, plan
from truetally.numerics.subclasses import Unmeasurable, plain_tensor
from truetally.numerics.targets import Blockwise, DelayedScaling, Target, elements_of, resolve
from truetally.reduce.fallback import Kernel, TritonKernel
from truetally.states import TensorStats

Scanner = Callable[[Tensor, Cast], Tensor]

NUMBA, TRITON = Kernel("Numba", "numerics"), TritonKernel("numerics")

_FUSED_BLOCKS = frozenset({16, 32, 64, 128, 256})
# The reference makes a dozen float64 copies of each piece.
REFERENCE_SHARE = 16


class _Patience:
    """Keeps `measure` to the reference until that has cost as long as loading a kernel does.

    Compiling one, the first time on a machine, takes ten seconds or more.
    """

    seconds = 0.5

    @classmethod
    def scanner(cls, x: Tensor) -> Scanner | None:
        if x.is_cpu and cls.seconds > 0:
            cls.seconds -= 2e-3 + 2e-7 * x.numel()  # estimated, so that every run chooses alike
        return reference.scan if x.is_cpu and cls.seconds > 0 else None


def measure(
    x: Tensor, target: str | Target | None = None, *, scale: Any = 1.0, axis: int | None = None
) -> TensorStats:
    """Return the statistics of `x`, and of what a cast to `target` would do to it.

    With a format, `x·scale` is cast. A recipe chooses its own scales, and `axis` says which way
    its blocks run. This waits for the tensor's device. A quantised tensor is measured by the values
    that it stands for, and a DTensor whole, so all of its ranks must call this.

    >>> readings = measure(torch.tensor([1e-4, 1.0, 500.0]), "e4m3").read()
    >>> readings["underflows"], readings["overflows"], readings["amax"]
    (1, 1, 500.0)
    >>> measure(torch.tensor([1e-2, 1.0, 500.0]), "mxfp8").read()["overflows"]
    0
    """
    try:
        x = plain_tensor(x)
    except Unmeasurable as error:
        warn(f"measure() skips a tensor: {error}")
        x = torch.empty([0] * x.ndim or 0)
    found = None if target is None else resolve(target)
    record = scan(x, _one_step(x, found, scale, axis), _Patience.scanner(x)).cpu().numpy()
    if found is None:
        return records.settle(record)
    if axis is not None and isinstance(found, Blockwise):
        found = replace(found, axis=axis)
    return records.settle(record, found.name, elements_of(found).name)


def quantize(
    x: Tensor, target: str | Target, *, scale: Any = 1.0, axis: int | None = None
) -> Tensor:
    """Return the values of `x` after a cast to `target` and back, in float32.

    Finite values round to nearest even and saturate. NaN and inf pass through, to stay visible.

    >>> quantize(torch.tensor([0.3, -5.0, 100.0]), "e2m1")
    tensor([ 0.5000, -4.0000,  6.0000])
    """
    source = plain_tensor(x)
    cast = _one_step(source, resolve(target), scale, axis)
    arranged = cast.arrange(source)
    result = torch.empty(arranged.shape, dtype=torch.float32, device=source.device)
    limit = pieces.limit_for(source) // REFERENCE_SHARE
    for index in pieces.indices(arranged.shape, limit, cast.block_shape):
        piece = arranged[index]
        values = reference.round_trip(piece.reshape(-1, piece.shape[-1]), cast)
        result[index] = values.view(piece.shape)
    if source.ndim:
        result = result.view(source.movedim(cast.axis, -1).shape).movedim(-1, cast.axis)
    device = x.device if isinstance(x, Tensor) else source.device
    return result.reshape(source.shape).contiguous().to(device)


def scan(x: Tensor, cast: Cast, scanner: Scanner | None = None) -> Tensor:
    """Return the record of `x` on its own device, without waiting for it."""
    if scanner is None:
        return _scan_fastest(x, cast)
    x = cast.arrange(x) if cast.in_blocks else pieces.in_memory_order(x)
    limit = pieces.limit_for(x)
    if scanner is reference.scan:
        limit //= REFERENCE_SHARE
    elif x.is_cpu and x.is_contiguous() and cast.suits_counting(x):
        # Nothing is copied, and each piece's table of counts has to be read.
        limit = 1 << 22 if x.numel() >= 1 << 24 else limit
    elif not x.is_cpu and x.is_contiguous() and x.itemsize > 1 and not cast.square:
        limit = 1 << 30  # nothing is copied, so the only bound is that of a 32-bit offset

    def scan_piece(index: pieces.Index) -> Tensor:
        piece = x[index] if index else x
        return scanner(piece.reshape(-1, piece.shape[-1]), cast)

    if 0 < x.numel() <= limit:
        return scan_piece(())
    threads = torch.get_num_threads() if x.is_cpu and scanner is not reference.scan else 1
    cuts = pieces.indices(x.shape, limit, cast.block_shape)
    if x.ndim == 2 and x.stride(0) < x.stride(1):  # a piece should be a run of memory
        cuts = (cut[::-1] for cut in pieces.indices(x.T.shape, limit, cast.block_shape[::-1]))
    record = records.fold(map_in_threads(scan_piece, cuts, threads))
    return records.empty(x.device) if record is None else record


def _one_step(x: Tensor, target: Target | None, scale: Any, axis: int | None) -> Cast:
    cast = plan(x, target, scale, axis)
    if isinstance(target, DelayedScaling):
        target.amaxes.step()
    return cast


def _scan_fastest(x: Tensor, cast: Cast) -> Tensor:
    kernel = NUMBA if x.is_cpu else TRITON
    fuses = x.dtype is not torch.float64 and (not cast.in_blocks or cast.block in _FUSED_BLOCKS)
    if not (fuses and kernel.may_try(x.device)):
        return scan(x, cast, reference.scan)
    try:
        return scan(x, cast, _kernel("cpu" if x.is_cpu else "gpu"))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # no compiler, one that has changed, or a card that is too old
        reraise_interruption(error)
        record = scan(x, cast, reference.scan)  # which raises too, if the fault is the tensor's
        kernel.refuse(x.device, repr(error))
        return record


@functools.cache
def _kernel(package: str) -> Scanner:
    scanner: Scanner = importlib.import_module(f"truetally.numerics.{package}.launch").scan
    return scanner
