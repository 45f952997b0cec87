"""Hooks that hand over a layer's six tensors, and leave its autograd graph as it is."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from truetally import internals
from truetally.errors import warn
from truetally.hooks import Function, Shield
from truetally.numerics.watching.layers import weight_of

TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")

Edge = tuple[Any, int]
Place = Callable[[Tensor], Tensor] | None


class Tap:
    """Calls `observe(name, tensor)` for those of a layer's tensors that are wanted.

    While none is, the module has no hook, and so no cost, unless the tap `stays`.
    """

    def __init__(
        self, module: nn.Module, observe: Callable[[str, Tensor], None], shield: Shield, stays: bool
    ) -> None:
        self._module = module
        self._observe = observe
        self._hook = shield.hook
        self._stays = stays
        self._wanted: Collection[str] = ()
        self._handles: list[RemovableHandle] = []
        self._calls: list[tuple[int | None, dict[str, Edge], set[int]]] = []
        self._place: Place = None
        self.want(())

    def want(self, tensors: Collection[str]) -> None:
        """Choose the tensors."""
        self._wanted = tensors
        if not (tensors or self._stays):
            self.remove()
        elif not self._handles:
            self._attach(self._before, "register_forward_pre_hook", with_kwargs=True)
            # Checkpointing cuts a recomputation short with an exception.
            self._attach(self._after, "register_forward_hook", always_call=True)
            if hasattr(weight_of(self._module), "placements"):
                self._attach(self._note_mesh, "register_forward_hook", prepend=True)

    def remove(self) -> None:
        """Take the hooks off."""
        while self._handles:
            self._handles.pop().remove()

    def _attach(self, function: Function, register: str, **options: bool) -> None:
        self._handles.append(self._hook(function).attach(self._module, register, **options))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is not self._module:  # a shallow copy, such as a replica, shares the hooks
            return
        # FSDP's own hook has just gathered the weight, and will free it after the call.
        inputs = list(_floats((args, kwargs)))
        sources = {"dgrad": inputs[0] if inputs else None, "wgrad": weight_of(module)}
        edges = {}
        has_edges = torch.is_grad_enabled() and any(name in self._wanted for name in sources)
        if has_edges and internals.next_node() is not None:
            for name, source in sources.items():
                if name in self._wanted and source is not None and source.requires_grad:
                    try:
                        edge = get_gradient_edge(source)
                    except Exception:  # it takes a view, which a subclass may refuse in any way
                        warn(f"the {name} of this {type(source).__name__} cannot be watched")
                    else:
                        edges[name] = edge.node, edge.output_nr
        borrowed = {id(internals.base_of(x)) for x in (*inputs, sources["wgrad"]) if x is not None}
        self._calls.append((internals.next_node() if edges else None, edges, borrowed))
        if not _is_recomputing():
            self._offer("activation", sources["dgrad"])
            self._offer("weight", sources["wgrad"])

    def _note_mesh(self, module: nn.Module, _: Any, result: Any) -> None:
        """Tensor parallelism's own hook is about to strip the output of its placements."""
        output: Any = next(_floats(result), None)
        if module is self._module and hasattr(output, "placements"):
            self._place = partial(_placed_like, output.device_mesh, output.shape)

    def _after(self, module: nn.Module, _: Any, result: Any) -> None:
        if module is not self._module or not self._calls:
            return
        first_node, edges, borrowed = self._calls.pop()
        outputs = list(_floats(result))
        place, self._place = self._place, None
        if outputs and not _is_recomputing():
            self._offer("output", outputs[0], place)
        if not outputs or outputs[0].grad_fn is None or not torch.is_grad_enabled():
            return
        if "gradient" in self._wanted:
            self._tap_output(outputs[0], borrowed, place)
        if first_node is not None:
            nodes = _nodes_since(first_node, outputs)
            for name, edge in edges.items():
                self._tap_edge(name, edge, nodes)

    def _tap_output(self, output: Tensor, borrowed: set[int], place: Place) -> None:
        # A linear layer returns a view, whose hooks an in-place activation after it would drop.
        base, shape = internals.base_of(output), output.shape
        if base is None:
            return
        whole = base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
        if base is not output and whole and base.grad_fn is not None and id(base) not in borrowed:
            base.register_hook(
                self._hook(
                    lambda g: self._offer(
                        "gradient", None if g is None else g.reshape(shape), place
                    )
                )
            )
        else:
            output.register_hook(self._hook(partial(self._offer, "gradient", place=place)))

    def _tap_edge(self, name: str, edge: Edge, nodes: list[Any]) -> None:
        """Observe what this call alone sends along an edge, which other layers may share."""
        senders = [
            (node, slot)
            for node in nodes
            for slot, target in enumerate(node.next_functions)
            if target == edge
        ]
        expected = len(senders)
        shares: list[Tensor | None] = []

        def collect(slot: int, gradients: tuple[Tensor | None, ...], _: Any) -> None:
            shares.append(gradients[slot])
            if len(shares) == expected:
                found = [share.detach() for share in shares if share is not None]
                shares.clear()
                self._offer(name, sum(found[1:], found[0]) if found else None)

        for node, slot in senders:
            node.register_hook(self._hook(partial(collect, slot)))

    def _offer(self, name: str, tensor: Tensor | None, place: Place = None) -> None:
        if name in self._wanted and tensor is not None and tensor.is_floating_point():
            if not internals.can_leave_dispatch_modes():
                return
            with internals.outside_dispatch_modes(), torch.no_grad():
                stripped = not hasattr(tensor, "placements")
                self._observe(name, place(tensor) if place and stripped else tensor)


class CompilerAlert:
    """Makes `torch.compile` notice hooks that come and go, as by default it does not."""

    _open: ClassVar[list["CompilerAlert"]] = []

    def __init__(self, model: nn.Module) -> None:
        found = internals.ignore_hooks(False)
        self.is_heard = found is not None
        self._found: bool = self._open[0]._found if self._open else bool(found)
        self._open.append(self)
        if any(map(internals.is_compiled, model.modules())):
            torch.compiler.reset()

    def end(self) -> None:
        """Put the setting back, unless another watcher still needs it."""
        if self in self._open:
            self._open.remove(self)
            if not self._open:
                internals.ignore_hooks(self._found)


def _placed_like(mesh: Any, shape: torch.Size, local: Any) -> Tensor:
    """Return a tensor of `shape`, or a shard of it, as a DTensor that says which."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = internals.waited(local)
    placement = Replicate() if local.shape == shape else Shard(0)
    return DTensor.from_local(local.detach(), mesh, [placement] * mesh.ndim)


def _is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward one, as under activation checkpointing."""
    return internals.backward_pass() != -1


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(item)


def _nodes_since(first: int, outputs: list[Tensor]) -> list[Any]:
    """Return the autograd nodes behind these outputs, as far back as the one numbered `first`."""
    found: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and internals.is_made_since(node, first):
            found[node] = None
            waiting += (target for target, _ in node.next_functions)
    return list(found)
