"""What all ranks agree on, and its form in a checkpoint."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, astuple
from typing import Any, NamedTuple

from truetally.errors import InputError
from truetally.report import Report, codec
from truetally.report.total import Total
from truetally.runlog import Position

FORMAT = 1
NOTHING = Report()


class History(NamedTuple):
    """The totals of the flushed windows, and the shared part of the open one."""

    position: Position
    totals: dict[str, Total]
    shared: Report = NOTHING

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

    def advanced(
        self, merged: Report, run: str, branch: str, *, closes: bool
    ) -> tuple["History", Report, Position]:
        """Return the history after an exchange, the whole window, and its place in the log."""
        before = self.position if self.position.window else Position(run, branch)
        window = merged if self.shared is NOTHING else self.shared.then(merged)
        if not closes:
            return History(before, self.totals, window), window, before
        totals = {name: total.then(window) for name, total in self.totals.items()}
        return History(Position(before.run, branch, before.window + 1), totals), window, before

    def dump(self) -> dict[str, Any]:
        """Return fixed keys around one string: `torch.distributed.checkpoint` loads only into
        keys that exist already, and `weights_only=True` only builtins. The checksum is inside the
        string, because a distributed checkpoint may take each key from another rank.
        """
        content = {
            "position": asdict(self.position),
            "totals": {name: codec.encode(total.report()) for name, total in self.totals.items()},
            "shared": codec.encode(self.shared),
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
            totals = {name: Total(codec.decode(data)) for name, data in content["totals"].items()}
            totals = {"run": totals["run"], **totals}
            position = Position(**content["position"])
            if [type(part) for part in astuple(position)] != [str, str, int]:
                raise ValueError("its place in the log is malformed")
            return cls(position, totals, codec.decode(content["shared"]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"this Tally state is damaged: {error}") from None


def _checksum(payload: str) -> str:
    return f"{zlib.crc32(payload.encode()):08x}"
