"""Extra forward passes, on a copy of the model, for evidence that the training does not show."""

import io
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truetally import internals
from truetally.analysis.detectors.detector import EXTRA_PASS
from truetally.errors import reraise_interruption
from truetally.guarding import stack
from truetally.guarding.calls import Call
from truetally.guarding.copying import Copier, Unsafe
from truetally.guarding.tensors import tensors_in
from truetally.random_state import RandomState

if TYPE_CHECKING:
    from truetally.guarding.training import Training

OnFunction = Callable[[Any, Mapping[str, Any], FrameType], None]


class ExtraPass:
    """Repeats one of the step's `calls` in evaluation mode, without gradients or autocast."""

    def __init__(self, training: "Training") -> None:
        self._training = training
        self.calls = [call for call in training.calls if call.arguments]
        self.call = next((call for call in self.calls if call.tokens), self.calls[0])
        self.shared: dict[Any, Any] = {}  # for what several detectors read
        self._can_run = True

    def run(
        self,
        call: Call | None = None,
        *,
        swap: tuple[Tensor, Tensor] | None = None,
        hooks: Mapping[nn.Module, Callable[..., Any]] | None = None,
        on_function: OnFunction | None = None,
    ) -> list[Tensor] | None:
        """Return the outputs, or None if the pass cannot be made. Every pass has the same seed.

        `swap` is an input and what takes its place. Each of the `hooks` is a forward hook for its
        module's copy. `on_function` gets each of torch's functions, its keywords and its caller.
        """
        call, copy = call or self.call, Copier()
        if not (self._can_run and call.arguments and call.inputs):
            return None
        try:
            if swap:
                copy.substitute(*swap)
            model, (args, kwargs) = copy(call.module), copy(call.arguments)
            for module, hook in (hooks or {}).items():
                copy(module).register_forward_hook(hook)
            with self._unnoticed(call, copy), _Functions(on_function):
                return tensors_in(model(*args, **kwargs))
        except Exception as error:
            reraise_interruption(error)
            reason = error if isinstance(error, Unsafe) else "an extra pass of the model failed"
            self._training.cannot_see(str(reason), EXTRA_PASS)
            self._can_run = False
            return None

    def _unnoticed(self, call: Call, copy: Copier) -> ExitStack:
        device = next(call.module.parameters(), call.inputs[0]).device
        with ExitStack() as contexts:
            contexts.callback(RandomState.of(device).restore)
            contexts.enter_context(self._training.tally.paused())
            contexts.enter_context(redirect_stdout(io.StringIO()))
            contexts.enter_context(redirect_stderr(io.StringIO()))
            contexts.enter_context(torch.compiler.set_stance("force_eager"))
            if torch.is_autocast_enabled(device.type):
                contexts.enter_context(torch.autocast(device.type, enabled=False))
            if not (mode := internals.vetting_operators(partial(_vet, copy.shared))):
                raise Unsafe("this version of torch cannot keep an extra pass from the weights")
            contexts.enter_context(mode)
            return contexts.pop_all()


class _Functions(TorchFunctionMode):
    """Any such mode also keeps torch's Transformer layers off their fused path."""

    def __init__(self, on_function: OnFunction | None) -> None:
        super().__init__()
        self._on_function = on_function

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._on_function:
            # Between here and the caller stand torch's dispatch, and the function if it is Python.
            outside = (f for f in stack.frames() if f.f_globals.get("__name__") not in _BETWEEN)
            self._on_function(function, kwargs or {}, next(outside))
        return function(*args, **kwargs or {})


_BETWEEN = __name__, "torch.overrides", "torch.nn.functional"


def offer(training: "Training") -> None:
    """Send the `extra_pass` event."""
    if not training.setup.extra_pass:
        training.cannot_see("extra_pass=False says so", EXTRA_PASS)
    elif any(not weight.has_copies or not weight.size for weight in training.survey.weights) and (
        training.world_size > 1
    ):
        training.cannot_see("the model is sharded", EXTRA_PASS)
    else:
        training.emit("extra_pass", ExtraPass(training))


def _vet(shared: set[int], name: str, written: list[Tensor]) -> None:
    if "c10d" in name:
        raise Unsafe("the model's forward pass communicates")
    if any(tensor.untyped_storage().data_ptr() in shared for tensor in written):
        raise Unsafe("the model's forward pass changes its weights or its inputs")
