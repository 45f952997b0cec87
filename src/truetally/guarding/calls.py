"""Hooks the model's calls. A call counts as training once a backward pass reaches it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truetally import internals
from truetally.analysis.detectors.detector import INSIDE, OUTPUTS
from truetally.guarding.loaders import Source
from truetally.guarding.losses import Loss
from truetally.guarding.tensors import (
    Rows,
    hashes_of,
    is_data,
    is_plain,
    no_grad,
    sample,
    shard,
    tensors_in,
)
from truetally.guarding.tokens import Tokens, from_gradient, from_labels
from truetally.recording.compiled import Emitter
from truetally.states.elementwise import IGNORED

if TYPE_CHECKING:
    from truetally.guarding.training import Training

_DEEPEST = 2
_KEPT_A_STEP = 4
_ROWS = 256  # of an output, each of which is a cache miss
_GRADIENTS_AT_MOST = 8  # of one call: a graph that is kept may be run any number of times


class Call:
    """One call of the model, or of a part of it if the model is never called whole.

    Its inputs are let go after its `backward` event, so `hashes` and `rows` must be asked for by
    then. In the first steps, a few calls keep their `arguments` until the step's end.
    """

    def __init__(
        self, module: nn.Module, inputs: list[Tensor], has_grad: bool, source: Source | None
    ) -> None:
        self.module, self.has_grad, self.source = module, has_grad, source
        self.inputs = [tensor for tensor in inputs if not tensor.is_nested]  # those have no shape
        self.is_training = module.training
        self.takes_activations = any(tensor.requires_grad for tensor in inputs)
        self.is_labelled: Tensor | None = None  # if it is given `labels`
        self.peaks: list[Tensor] = []  # of the outputs, which show NaN and inf
        self.gradient_sums: list[Tensor] = []  # likewise
        self.arguments: tuple[Any, Mapping[str, Any]] | None = None
        self.shapes: list[tuple[int, ...]] = []  # of all outputs, if the arguments are kept
        self.reached: list[int] = []  # the outputs that have had a gradient
        self.tokens: list[Tokens] = []

    @cached_property
    def hashes(self) -> list[Tensor]:
        """A hash of each of the first few inputs."""
        return hashes_of(self.inputs)

    @cached_property
    def rows(self) -> Rows | None:
        """Those of the first input."""
        return Rows(shard(self.inputs[0])) if self.inputs and is_data(self.inputs[0]) else None

    def release(self) -> None:
        self.inputs, self.arguments = [], None


class CallHooks:
    """Sends the events `forward`, `loss` and `backward`."""

    def __init__(self, training: "Training") -> None:
        self._training = training
        self._backward_pass, self._latest_pass = internals.backward_probe(), -1
        self._receiver = training.hook(self._after_traced)
        self._emitter = Emitter(self._receiver.__call__)
        self._handles: list[Any] = []
        self._entries: list[nn.Module] = []
        self._depth = self._kept = 0
        self._thread = threading.get_ident()
        self.ever_called = self.is_compiled = self._sees_outputs = self._has_arrivals = False
        self._hook([training.model])

    def end_step(self) -> None:
        """Hook the model's parts if it is never called whole, as in a LightningModule or a GAN."""
        self._kept, self._latest_pass = 0, -1
        if not self.ever_called and self._depth < _DEEPEST:
            self._depth += 1
            opaque = internals.is_compiled_wrapper
            self._hook([c for m in self._entries if not opaque(m) for c in m.children()])

    def gradient_arrives(self) -> None:
        """Take a parameter's gradient as the sign of a backward pass, if no output gives one."""
        self._has_arrivals = True
        if not self._sees_outputs:
            self._begin_backward()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _hook(self, modules: Sequence[nn.Module]) -> None:
        self._entries = [entry for module in modules for entry in _entries(module)]
        hook = self._training.hook(self._after, self._while_tracing)
        self._handles += [
            hook.attach(m, "register_forward_hook", with_kwargs=True) for m in self._entries
        ]

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        training, has_grad = self._training, torch.is_grad_enabled()
        if self._backward_pass() != -1:
            return
        if has_grad and not self.ever_called:
            self.ever_called, self.is_compiled = True, internals.is_called_by_the_compiler()
        if training.tally.is_paused:
            return
        outputs = tensors_in(output) if has_grad else []
        results = [tensor for tensor in outputs if tensor.grad_fn is not None]
        if has_grad and not results:
            return
        call = Call(module, tensors_in((args, kwargs)), has_grad, training.source)
        with torch.no_grad():
            if has_grad:
                self._sees_outputs = True
                self._prepare(call, _labels(args, kwargs))
                call.peaks = [edge.amax().float() for edge in _edges(results)]
                if training.is_early and self._kept < _KEPT_A_STEP and not call.takes_activations:
                    self._kept, call.arguments = self._kept + 1, (args, kwargs)
                    call.shapes = [() if x.is_nested else tuple(x.shape) for x in outputs]
            training.emit("forward", call)
        for index, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                tensor.register_hook(training.hook(partial(self._reached, call, index)))

    def _prepare(self, call: Call, labels: Tensor | None) -> None:
        self._thread, self._latest_pass = threading.get_ident(), -1
        call.is_labelled = None if labels is None else (shard(labels) != IGNORED).any()
        self._training.optimizers.choose_first_sentinels()

    def _reached(self, call: Call, index: int, gradient: Tensor | None) -> None:
        if self._handles and len(call.reached) < _GRADIENTS_AT_MOST:
            with no_grad():
                self._take_gradient(call, index, gradient)

    def _take_gradient(self, call: Call, index: int, gradient: Tensor | None) -> None:
        self._begin_backward()
        call.reached.append(index)
        if gradient is not None:
            if not self._has_arrivals:  # a sentinel's own gradient shows as much, for less
                call.gradient_sums += [x.sum(dtype=torch.float32) for x in _edges([gradient])]
            if call.arguments and call.reached.count(index) == 1 and is_data(gradient):
                # What a gradient shows goes before what the labels and the model's class imply.
                found = from_gradient(call, index, gradient) if gradient.ndim else from_labels(call)
                shown = [tokens for tokens in call.tokens if not tokens.is_implied]
                call.tokens = shown + found if found and gradient.ndim else call.tokens or found
        if len(call.reached) == 1:
            self._training.trains_on(call)

    def _begin_backward(self) -> None:
        if (running := self._backward_pass()) != self._latest_pass:
            self._latest_pass = running
            self._training.emit("loss", Loss(self._thread))

    def _while_tracing(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Only inputs go to the graph's operator: an output would change how the graph is fused."""
        if torch.is_grad_enabled():
            try:
                given, mode = [_labels(args, kwargs), *tensors_in((args, kwargs))], module.training
            except Exception:  # a warning from here would break the graph, so its operator fails
                given, mode = [], None
            plain = [tensor if type(tensor) is Tensor else None for tensor in given]
            # A tensor on the host keeps the operator out of CUDA graphs, which run no Python.
            self._emitter.emit((mode,), [torch.empty(0, device="cpu"), *plain])

    @torch.no_grad()
    def _after_traced(self, constants: tuple[bool | None], parts: list[Tensor | None]) -> None:
        (mode,), training = constants, self._training
        if mode is None:
            raise TypeError("the compiled model's inputs cannot be read")
        self.ever_called = self.is_compiled = True
        if self._handles and self._backward_pass() == -1 and not training.tally.is_paused:
            _, labels, *inputs = parts
            call = Call(training.model, [x for x in inputs if x is not None], True, training.source)
            call.is_training = mode
            self._prepare(call, labels)
            training.cannot_see("the model's call is inside a compiled graph", INSIDE, OUTPUTS)
            training.emit("forward", call)
            training.trains_on(call)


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
    """Return one element each of many rows. A NaN that has been through a layer fills its row."""
    parts = [part for part in map(shard, tensors) if is_plain(part) and part.numel()]
    edges = [part[..., 0] if part.ndim > 1 else part for part in parts]
    return [edge if edge.numel() <= _ROWS else sample(edge, _ROWS) for edge in edges]
