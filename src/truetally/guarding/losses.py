"""The loss that a backward pass begins at, which the script need not hand over."""

from functools import cached_property
from typing import Any

from truetally import internals
from truetally.guarding import stack


class Loss:
    """It is read from the stack on demand, and so only during the `loss` event."""

    def __init__(self, thread: int) -> None:
        self._thread = thread

    @property
    def accumulates(self) -> bool:
        """Whether the pass adds to the parameters' `grad`, as `autograd.grad` does not."""
        return self._tensors is not None

    @property
    def line(self) -> str:
        """Where the script called `backward`."""
        return stack.users_line(self._thread)

    @cached_property
    def roots(self) -> list[Any]:
        """The autograd nodes that made the loss."""
        return [tensor.grad_fn for tensor in self._tensors or () if tensor.grad_fn is not None]

    @cached_property
    def nodes(self) -> list[Any]:
        """The whole autograd graph, from the loss on."""
        nodes, known = list(self.roots), set(self.roots)
        for node in nodes:
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in known:
                    known.add(earlier)
                    nodes.append(earlier)
        return nodes

    shape = staticmethod(internals.shape_made_by)
    is_averaging = staticmethod(internals.is_averaging)

    @cached_property
    def _tensors(self) -> list[Any] | None:
        return stack.backward_roots(self._thread)
