"""Transformer Engine's statistics and schedules, as probes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from truetally.errors import InputError
from truetally.numerics.targets import (
    RECIPES,
    BlockScaling,
    Blockwise,
    Target,
    check_choice,
    elements_of,
    for_tensor,
    resolve,
)
from truetally.numerics.watching.probes import Probe, View

SCHEDULE_KEYS = ("freq", "start_step", "end_step", "start_end_list")

_BLOCKWISE = "max_blockwise_dynamic_range"
_OF_VALUES = ("min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range")
_OF_CASTS = ("underflows%", "overflows%", "scale_inv_min", "scale_inv_max", "mse")


@dataclass(frozen=True)
class StepSchedule:
    """Every `freq`-th step within any of the spans, whose bounds are inclusive."""

    freq: int
    spans: tuple[tuple[int, float], ...]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "StepSchedule":
        """Read the schedule of a feature."""
        spans = options.get("start_end_list") or [
            [options.get("start_step"), options.get("end_step")]
        ]
        if not isinstance(spans, list) or any(
            not isinstance(s, list) or len(s) != 2 for s in spans
        ):
            raise InputError(f"start_end_list is a list of [start, end] pairs, not {spans!r}")
        bounds = tuple(
            (
                0 if start is None else _whole("start_step", start, 0),
                float("inf") if end in (None, -1) else _whole("end_step", end, start or 0),
            )
            for start, end in spans
        )
        freq = options.get("freq")
        return cls(1 if freq is None else _whole("freq", freq, 1), bounds)

    def __call__(self, step: int) -> bool:
        return step % self.freq == 0 and any(start <= step <= end for start, end in self.spans)


@dataclass(frozen=True)
class Request:
    """One statistic of one tensor, and the pass that it is read from."""

    name: str
    tensor: str
    steps: StepSchedule
    target: Target | None = None
    columnwise: bool = False


def requests(
    feature: str, tensor: str, options: Mapping[str, Any], recipe: str | Target | None
) -> list[Request]:
    """Read a logging feature's `stats`. `recipe` is for those that name none."""
    stats, steps = options.get("stats"), StepSchedule.of(options)
    if not stats or not isinstance(stats, list):
        raise InputError(f"stats must list what to log for {tensor}, as in `stats: [max]`")
    if feature == "LogTensorStats":
        return [request for stat in stats for request in _of_values(stat, tensor, steps)]
    usual = "nvfp4" if feature == "LogNvfp4TensorStats" else recipe or "fp8_current_scaling"
    found = []
    for stat in stats:
        whole = str(stat).removesuffix("_columnwise")
        named = next((name for name in RECIPES if whole.startswith(f"{name}_")), None)
        check_choice("statistic", whole.removeprefix(f"{named}_"), _OF_CASTS)
        target = for_tensor(named or usual, tensor)
        # Transformer Engine tells NVFP4's statistics from FP8's by this prefix.
        name = f"nvfp4_{stat}" if feature == "LogNvfp4TensorStats" and not named else stat
        turned = whole != stat and isinstance(target, Blockwise)
        found.append(Request(name, tensor, steps, target, turned))
    return found


def probes(wanted: list[Request]) -> list[Probe]:
    """Return one layer's probes. Statistics that can be read from one pass share it."""
    schedules: dict[Request, list[StepSchedule]] = {}
    for request in wanted:  # a statistic that two sections ask for counts once a step
        schedules.setdefault(replace(request, steps=StepSchedule(1, ())), []).append(request.steps)
    passes: dict[tuple[str, _Any, Target | None, bool], list[str]] = {}
    for request, steps in schedules.items():
        key = request.tensor, _Any(tuple(steps)), request.target, request.columnwise
        passes.setdefault(key, []).append(request.name)
    found = []
    for (tensor, schedule, target, columnwise), names in passes.items():
        cast = ("", "") if target is None else (resolve(target).name, elements_of(target).name)
        own = None if target is None else for_tensor(target, tensor)
        found.append(Probe(tensor, schedule, own, (View("", *cast, " ".join(names)),), columnwise))
    return found


@dataclass(frozen=True)
class _Any:
    schedules: tuple[StepSchedule, ...]

    def __call__(self, step: int) -> bool:
        return any(schedule(step) for schedule in self.schedules)


def _of_values(stat: Any, tensor: str, steps: StepSchedule) -> list[Request]:
    options: Any = {}
    if isinstance(stat, dict) and list(stat) == [_BLOCKWISE]:
        stat, options = _BLOCKWISE, stat[_BLOCKWISE] or {}
    check_choice("statistic", stat, (*_OF_VALUES, _BLOCKWISE))
    if stat != _BLOCKWISE:
        return [Request(stat, tensor, steps)]
    if not isinstance(options, dict):
        raise InputError(f"{_BLOCKWISE} takes options such as `block_size: 32`, not {options!r}")
    for option in options:
        check_choice("option", option, ("block_size", "dims", "max_over_orientations"))
    block, dims = _whole("block_size", options.get("block_size", 32), 1), options.get("dims", 1)
    if dims not in (1, 2):
        raise InputError(f"dims is 1 or 2, not {dims!r}")
    # Transformer Engine takes both ways for these two, and rows alone for the rest.
    both = options.get("max_over_orientations", tensor in ("activation", "weight"))
    name = f"{_BLOCKWISE}_block_size_{block}_dims_{dims}{'_max_over_orientations' * bool(both)}"
    rows = Request(name, tensor, steps, BlockScaling(block=block, square=dims == 2))
    columns = replace(rows, name=f"{name}_columnwise", columnwise=True)
    return [rows, columns] if both and dims == 1 else [rows]


def _whole(name: str, value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        raise InputError(f"{name} is a whole number from {least} up, not {value!r}")
    return value
