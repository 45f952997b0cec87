"""A report's mergeable part as plain data, as the run log and checkpoints store it."""

from typing import Any

from truetally.report.report import Report
from truetally.states import Elapsed, codec


def encode(report: Report) -> dict[str, Any]:
    """Return the step, the clock and the states, fit for strict JSON."""
    return {
        "step": report.step,
        "elapsed": codec.encode(report.elapsed)[1],
        "states": {name: codec.encode(state) for name, state in report.states.items()},
    }


def decode(data: dict[str, Any]) -> Report:
    """Undo `encode`. Malformed data raises `ValueError`."""
    try:
        elapsed = codec.decode([Elapsed.kind, data["elapsed"]])
        assert isinstance(elapsed, Elapsed)
        durations = elapsed.seconds, *elapsed.phases.values(), *elapsed.rank_seconds.values()
        if type(data["step"]) is not int or not all(isinstance(d, int | float) for d in durations):
            raise ValueError("malformed window: its step or its times are not numbers")
        if not all(type(phase) is str for phase in (*elapsed.phases, *elapsed.rank_seconds)):
            raise ValueError("malformed window: a phase has no name")
        states = {name: codec.decode(state) for name, state in data["states"].items()}
        return Report(states, step=data["step"], elapsed=elapsed)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"malformed window: {error!r}") from None
