"""Finds a model's layers, under names that do not change when it is wrapped."""

import difflib
import re
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.utils import parametrize

from truetally.errors import InputError
from truetally.internals import WRAPPED

Selector = str | re.Pattern[str] | type[nn.Module]

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by name, without the parts that DDP, checkpointing and compiling add."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"watch() takes a torch.nn.Module first, not {type(model).__name__}")
    found: dict[str, nn.Module] = {}
    seen = set()

    def visit(module: nn.Module, path: tuple[str, ...]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        found[".".join(path) or "model"] = module  # what is wrapped replaces its wrapper
        for name, child in module.named_children():
            if name in WRAPPED or isinstance(module, _PARALLEL):
                visit(child, path)
            elif name != "parametrizations":
                visit(child, (*path, name))

    visit(model, ())
    return found


def weight_of(module: nn.Module) -> Tensor | None:
    """Return a module's own weight, if it has one."""
    if parametrize.is_parametrized(module, "weight"):
        # Reading `weight` would run the parametrisation, which spectral norm takes as a step.
        sources = module.get_submodule("parametrizations.weight").parameters(recurse=False)
        return max(sources, key=Tensor.numel, default=None)
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor):
        return weight
    return next((p for name, p in module.named_parameters(recurse=False) if "weight" in name), None)


def owners(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Keep the modules that own a weight."""
    return {name: module for name, module in modules.items() if weight_of(module) is not None}


def select(model: nn.Module, layers: Selector | Iterable[Selector]) -> dict[str, nn.Module]:
    """Return the layers that any selector picks, or raise if one of them picks none."""
    modules = named_modules(model)
    weighted = owners(modules)
    selectors = [layers] if isinstance(layers, str | re.Pattern | type) else list(layers)
    if not selectors:
        raise InputError("layers= is empty, so there is nothing to watch")
    picked: set[str] = set()
    for selector in selectors:
        if isinstance(selector, type):
            names = [name for name, module in modules.items() if isinstance(module, selector)]
            if not names:
                kinds = ", ".join(sorted({type(module).__name__ for module in weighted.values()}))
                raise InputError(f"no layer is a {selector.__name__}; the model has {kinds}")
        else:
            pattern = compiled(selector)
            names = [name for name in weighted if pattern.search(name)]
            if not names:
                near = difflib.get_close_matches(pattern.pattern, weighted, 5, 0)
                hint = f"the nearest are {', '.join(near)}" if near else "none owns a weight"
                raise InputError(f"the pattern {pattern.pattern!r} matches no layer; {hint}")
        picked.update(names)
    return {name: module for name, module in modules.items() if name in picked}


def compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """Compile a pattern over layers' names."""
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"layers are chosen by a pattern or a module type, not by {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}") from None
