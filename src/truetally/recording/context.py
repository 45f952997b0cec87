"""Tells when a call is not the training loop's own: traced, captured, or recomputed."""

import sys
from collections.abc import Callable
from types import FrameType


def probes() -> tuple[Callable[[], bool], Callable[[], bool], Callable[[], int]]:
    """Return what tells tracing by `torch.compile`, capture in a CUDA graph, and the running
    backward pass's id, or -1.

    Every recording asks all three, so they are the quickest functions that will do.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return _is_traced, is_capturing, _backward_pass
    from truetally import internals

    capture = is_capturing if torch.backends.cuda.is_built() else bool
    return torch.compiler.is_dynamo_compiling, capture, internals.backward_probe()


def is_capturing() -> bool:
    """Tell whether a CUDA graph is being captured, without starting CUDA to ask."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing()


def refuse_capture(what: str) -> None:
    """Raise if a CUDA graph is being captured, since its replays would leave `what` out."""
    if is_capturing():
        raise RuntimeError(
            f"{what} runs on the host, so a CUDA graph cannot replay it; move it out of the graph"
        )


def unprepared(name: str) -> RuntimeError:
    """Return the error for a call that is first made while a CUDA graph is being captured."""
    return RuntimeError(
        f"{name!r} has no cells on the device yet, and a CUDA graph cannot make them: make this "
        "call, with the same labels, before the capture too (under paused(), not to count it)"
    )


def _is_traced() -> bool:
    return "torch" in sys.modules and probes()[0]()


def _backward_pass() -> int:
    return probes()[2]() if "torch" in sys.modules else -1


def is_recomputation() -> bool:
    """Tell, inside a backward pass, activation checkpointing's second forward from a real hook.

    Autograd has no flag for it, so the innermost telling frame decides. The checkpoint functions
    of Megatron, DeepSpeed and Transformer Engine are named as torch's own is.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd":
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        if frame.f_code.co_name == "backward" and "ctx" in frame.f_code.co_varnames:
            return "Checkpoint" in type(frame.f_locals["ctx"]).__name__
        frame = frame.f_back
    return False
