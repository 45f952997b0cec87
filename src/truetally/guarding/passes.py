"""Watches the model's forward passes. One counts as training once a backward pass reaches it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truetally import internals
from truetally.guarding.notebook import Notebook
from truetally.guarding.tensors import fingerprint, is_plain, sample, shard, tensors_in
from truetally.recording.compiled import Emitter

IGNORED_LABEL = -100

_DEEPEST = 2


@dataclass
class Pass:
    """What one forward pass showed, in 0-dimensional tensors.

    The `outputs` and their `gradients` are extremes or sums, so they show NaN and inf.
    """

    hashes: list[Tensor]
    labelled: Tensor | None
    evaluating: bool
    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)


class Passes:
    """Gives `trained` each pass that trains, and calls `backward` as each backward pass starts."""

    def __init__(
        self,
        model: nn.Module,
        notebook: Notebook,
        wants_hashes: Callable[[], bool],
        is_evaluating: Callable[[bool], bool],
        trained: Callable[[Pass], None],
        backward: Callable[[], None],
    ) -> None:
        self._notebook, self._wants_hashes = notebook, wants_hashes
        self._is_evaluating, self._trained, self._backward = is_evaluating, trained, backward
        self._backward_pass = internals.backward_probe()
        self._receiver = notebook.hook(self._after_traced)
        self._emitter = Emitter(self._receiver.__call__)
        self._handles: list[Any] = []
        self._entries: list[nn.Module] = []
        self._depth = 0
        self.ever_called = self.is_compiled = False
        self._hook([model])

    def widen(self) -> None:
        """Hook the model's parts if it is never called whole, as in a LightningModule or a GAN."""
        if not self.ever_called and self._depth < _DEEPEST:
            self._depth += 1
            opaque = internals.is_compiled_wrapper
            self._hook([c for m in self._entries if not opaque(m) for c in m.children()])

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _hook(self, modules: Sequence[nn.Module]) -> None:
        self._entries = [entry for module in modules for entry in _entries(module)]
        hook = self._notebook.hook(self._after, self._while_tracing)
        self._handles += [
            hook.attach(m, "register_forward_hook", with_kwargs=True) for m in self._entries
        ]

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.is_grad_enabled() or self._backward_pass() != -1:
            return
        if not self.ever_called:
            self.ever_called, self.is_compiled = True, internals.is_called_by_the_compiler()
        results = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if not results or self._notebook.tally.is_paused:
            return
        with torch.no_grad():
            seen = self._look(tensors_in((args, kwargs)), _labels(args, kwargs), module.training)
            seen.outputs = [edge.amax().float() for edge in _edges(results)]
        hook = self._notebook.hook(partial(self._reached, seen, []))
        for result in results:
            result.register_hook(hook)

    def _reached(self, seen: Pass, visits: list[None], gradient: Tensor | None) -> None:
        if len(visits) < 8:  # a graph that is kept may be run any number of times
            visits.append(None)
            given = [] if gradient is None else [gradient]
            seen.gradients += [edge.sum(dtype=torch.float32) for edge in _edges(given)]
        if len(visits) == 1:
            self._backward()
            self._trained(seen)

    def _while_tracing(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Only inputs go to the graph's operator: an output would change how the graph is fused."""
        if torch.is_grad_enabled():
            try:
                given, training = (
                    [_labels(args, kwargs), *tensors_in((args, kwargs))],
                    module.training,
                )
            except Exception:  # a warning from here would break the graph, so its operator fails
                given, training = [], None
            plain = [tensor if type(tensor) is Tensor else None for tensor in given]
            # A tensor on the host keeps the operator out of CUDA graphs, which run no Python.
            self._emitter.emit((training,), [torch.empty(0, device="cpu"), *plain])

    def _after_traced(self, constants: tuple[bool | None], parts: list[Tensor | None]) -> None:
        (training,) = constants
        if training is None:
            raise TypeError("the compiled model's inputs cannot be read")
        self.ever_called = self.is_compiled = True
        if self._handles and self._backward_pass() == -1 and not self._notebook.tally.is_paused:
            _, labels, *inputs = parts
            self._trained(self._look([t for t in inputs if t is not None], labels, training))

    def _look(self, inputs: list[Tensor], labels: Tensor | None, training: bool) -> Pass:
        data = [tensor for tensor in inputs if not tensor.requires_grad]  # and not activations
        parts = map(shard, data if self._wants_hashes() else ())
        hashes = [fingerprint(sample(part)) for part in parts if is_plain(part)]
        labelled = None if labels is None else (shard(labels) != IGNORED_LABEL).any()
        return Pass(hashes, labelled, self._is_evaluating(training))


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """Yield what a call of `module`, or of any member of a collection, is sure to go through."""
    if isinstance(module, DistributedDataParallel | nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _entries(child)
    elif next(module.parameters(), None) is not None:
        yield module


def _labels(args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    batch = args[0] if args and isinstance(args[0], Mapping) else kwargs
    labels = batch.get("labels")
    return labels if isinstance(labels, Tensor) and labels.dtype == torch.int64 else None


def _edges(tensors: list[Tensor]) -> list[Tensor]:
    """Return one element of each row. A NaN that has been through a layer fills its row."""
    parts = [part for part in map(shard, tensors) if is_plain(part) and part.numel()]
    return [part[..., 0] if part.ndim > 1 else part for part in parts]
