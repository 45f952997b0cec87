"""What all ranks agree on, and its form in a checkpoint."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, astuple
from typing import Any, NamedTuple

from truetally.errors import InputError
from truetally.report import Report
from truetally.report.report import Total
from truetally.runlog import Position
from truetally.runlog.writer import new_id
from truetally.states import Elapsed, codec

FORMAT = 1
NOTHING = Report()


class History(NamedTuple):
    """The totals of the flushed windows, and the shared part of the open one."""

    position: Position
    totals: dict[str, Total]
    shared: Report = NOTHING
    # A checkpoint has none of the rest.
    branch: str = ""  # of the log, on which the next window goes
    equalled_by: str = ""  # the call that last made the ranks' states equal
    is_unsaved: bool = False  # some of `shared` was recorded here, and not restored
    resumed: int | None = None  # the step of a state that was loaded since the last flush
    origin: str = ""  # the checksum of one that was loaded since the last exchange

    def total(self, window: str) -> Report:
        """Return a named total."""
        if window not in self.totals:
            known = ", ".join(map(repr, self.totals))
            raise KeyError(f"there is no window {window!r}, only {known}; reset() starts one")
        return self.totals[window].report()

    def reset(self, window: str) -> None:
        """Start a named total afresh."""
        if not isinstance(window, str):
            raise TypeError(f"a window's name is a string, not {type(window).__name__}")
        self.totals[window] = Total(Report(step=self.totals["run"].step))

    def dump(self) -> dict[str, Any]:
        """Return fixed keys around one string: `torch.distributed.checkpoint` loads only into
        keys that exist already, and `weights_only=True` only builtins. The checksum is inside the
        string, because a distributed checkpoint may take each key from another rank.
        """
        content = {
            "position": asdict(self.position),
            "totals": {name: _encode(total.report()) for name, total in self.totals.items()},
            "shared": _encode(self.shared),
        }
        payload = json.dumps(content, allow_nan=False, separators=(",", ":"))
        return {"format": FORMAT, "payload": _checksum(payload) + payload}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "History":
        """Undo `dump`, or raise `InputError`."""
        if not isinstance(saved, Mapping) or not isinstance(saved.get("format"), int):
            raise InputError("this is not a Tally's state_dict: it has no format number")
        if saved["format"] > FORMAT:
            raise InputError(
                f"this Tally state has format {saved['format']}, and this truetally reads up to "
                f"{FORMAT}; upgrade truetally"
            )
        try:
            checksum, payload = saved["payload"][:8], saved["payload"][8:]
            if _checksum(payload) != checksum:
                raise ValueError("its checksum does not match")
            content = json.loads(payload)
            totals = {name: Total(_decode(data)) for name, data in content["totals"].items()}
            totals = {"run": totals["run"], **totals}
            position = Position(**content["position"])
            if [type(part) for part in astuple(position)] != [str, str, int]:
                raise ValueError("its place in the log is malformed")
            shared = _decode(content["shared"])
            origin = checksum if position.window or shared.states else ""
            step = totals["run"].step
            return cls(position, totals, shared, new_id(), "load", False, step, origin)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"this Tally state is damaged: {error}") from None


def _checksum(payload: str) -> str:
    return f"{zlib.crc32(payload.encode()):08x}"


def _encode(report: Report) -> dict[str, Any]:
    """Return the step, the clock and the states, fit for strict JSON."""
    return {
        "step": report.step,
        "elapsed": codec.encode(report.elapsed)[1],
        "states": {name: codec.encode(state) for name, state in report.states.items()},
    }


def _decode(data: dict[str, Any]) -> Report:
    """Undo `_encode`. Malformed data raises `ValueError`."""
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
