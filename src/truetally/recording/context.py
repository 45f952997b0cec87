"""Tells when a call is not the training loop's own: traced by a compiler, or recomputed."""

import sys
from collections.abc import Callable
from types import FrameType


def probes() -> tuple[Callable[[], bool], Callable[[], int]]:
    """Return what tells tracing by `torch.compile`, and the running backward pass's id, or -1.

    Every recording asks both, so they are torch's own functions if torch is there already.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return _is_traced, _backward_pass
    return torch.compiler.is_dynamo_compiling, torch._C._current_graph_task_id


def _is_traced() -> bool:
    return "torch" in sys.modules and probes()[0]()


def _backward_pass() -> int:
    return probes()[1]() if "torch" in sys.modules else -1


def is_recomputation() -> bool:
    """Tell, inside a backward pass, activation checkpointing's second forward from a real hook.

    Autograd has no flag for it, so the innermost telling frame decides. The checkpoint functions
    of Megatron, DeepSpeed and Transformer Engine are named as torch's own is.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name == "recompute_fn":
            return True
        if frame.f_code.co_name == "backward" and "ctx" in frame.f_code.co_varnames:
            return "Checkpoint" in type(frame.f_locals["ctx"]).__name__
        frame = frame.f_back
    return False
