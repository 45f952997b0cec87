"""Says what ended a run, from the tracebacks that its processes left and from how it exited."""

import re
import signal

from truetally.analysis.stalls import place_of
from truetally.importers.failures import cause_of
from truetally.runlog.run import Failure

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_UNINDENTED = re.compile(r"^\S.*", re.MULTILINE)
# A parent's exception tells of the rank that failed first: `mp.spawn`'s, or torchrun's.
_RAISED = re.compile(r"-- Process (\d+) terminated with the following error")
_EXITED = re.compile(r"process (\d+) terminated with (?:signal (\w+)|exit code (\d+))")
_ROOT_CAUSE = re.compile(r"Root Cause.*?rank *: (\d+).*?exitcode *: (-?\d+)", re.DOTALL)


def in_traceback(text: str, rank: int | None = None) -> Failure:
    """Return the failure that a traceback tells of."""
    if match := _ROOT_CAUSE.search(text):
        return of_status(int(match[2]), int(match[1]))
    if match := _EXITED.search(text):
        number = getattr(signal, match[2], signal.SIGKILL) if match[2] else -int(match[3])
        return of_status(-number, int(match[1]))
    rank = int(match[1]) if (match := _RAISED.search(text)) else rank
    last = text.rpartition("Traceback (most recent call last):")[2]
    stack = [(file, int(line), function) for file, line, function in _FRAME.findall(last)]
    said = match[0] if (match := _UNINDENTED.search(last)) else "an exception"
    cause = "traceback" if (cause := cause_of(said)) == "killed" else cause
    return Failure(cause, said, 0, None, rank, place_of(stack).line if stack else "")


def of_status(status: int, rank: int | None = None) -> Failure:
    """Return the failure that an exit status stands for. A signal's is minus its number."""
    who = "the command" if rank is None else "the process"
    number = -status if status < 0 else status - 128  # as a shell passes it on
    if number == signal.SIGINT:
        return Failure("killed", f"KeyboardInterrupt: {who} got SIGINT", 0, None, rank)
    if number in {*signal.Signals}:
        text = f"{who} was ended by {signal.Signals(number).name}"
        return Failure(cause_of(text), text, 0, None, rank)
    return Failure("traceback", f"{who} exited with status {status}", 0, None, rank)


def telling(failures: list[Failure]) -> list[Failure]:
    """Return each rank's first failure. One that names a line goes before a bare status."""
    first: dict[int | None, Failure] = {}
    for failure in sorted(failures, key=lambda failure: (failure.is_echo, not failure.where)):
        first.setdefault(failure.rank, failure)
    has_a_rank = any(rank is not None and not one.is_echo for rank, one in first.items())
    return [one for rank, one in first.items() if not (has_a_rank and rank is None)]
