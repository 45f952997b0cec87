"""The marks that Megatron puts on a plain parameter which is a shard or an expert."""

from collections.abc import Iterable

from torch import Tensor, nn

from truetally.internals import UNPLACED
from truetally.private import Private

_SHARD = Private("megatron", "tensor_model_parallel", UNPLACED)
_REDUCED = Private("megatron", "allreduce", UNPLACED)


def is_marked_as_own(parameter: Tensor) -> bool:
    """Tell whether each rank has other values in a parameter."""
    return getattr(parameter, _SHARD.path, False) or not getattr(parameter, _REDUCED.path, True)


def has_its_marks(modules: Iterable[nn.Module]) -> bool:
    """Tell whether Megatron's parallel layers, if there are any, bear the marks that are known."""
    layers = [
        module
        for module in modules
        if type(module).__name__.endswith("ParallelLinear")
        and type(module).__module__.startswith("megatron.")
    ]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    for mark in (_SHARD, _REDUCED) if parameters else ():
        if not any(hasattr(parameter, mark.path) for parameter in parameters):
            mark.miss()
            return False
    return True
