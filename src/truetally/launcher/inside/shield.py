"""Keeps the launcher's own errors from the script, and tells what is therefore not watched."""

from collections.abc import Callable
from typing import Any

from truetally.errors import reraise_interruption, without_secrets
from truetally.launcher import spool

# The parts that can fail by themselves.
ALL = "The launcher's watch"
LOSSES = "The recording of losses"
GUARD = "The guard"
PRINTS = "The check of printed figures"
RECORD = "The run's record"
TRAINER = "The copying of the Trainer's figures"


class Shield:
    """`send` takes a record for the launcher, and `beat` tells where the rank stands."""

    def __init__(self, send: Callable[[spool.Record], None], beat: Callable[[], spool.Beat]):
        self._send, self._beat = send, beat
        self.off: set[str] = set()
        self._notes: set[str] = set()

    def call(self, part: str, function: Callable[..., Any], *args: Any) -> Any:
        """Return what a function returns. If it raises, the part is off from then on."""
        try:
            return None if part in self.off else function(*args)
        except Exception as error:
            reraise_interruption(error)
            self.fail(part, error)
            return None

    def fail(self, part: str, error: Exception) -> None:
        if part not in self.off:
            self.off.add(part)
            beat = self._beat()
            where = f"on rank {beat.rank} from step {beat.step + 1:,}"
            self.note(f"{part} is off {where}, after {error!r}.", is_urgent=True)
            if part == ALL:  # or the rank's silence would be taken for a stall
                self._send(spool.End())

    def note(self, text: str, *, is_urgent: bool = False) -> None:
        """Tell, once, of something that is not watched."""
        if text not in self._notes:
            self._notes.add(text)
            self._send(spool.Note(without_secrets(text), is_urgent))
