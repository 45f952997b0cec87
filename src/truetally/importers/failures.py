"""Picks out of a console log the lines that tell of a failure, and says what caused each."""

import re
from collections import deque

from truetally.runlog.run import Cause, Failure

HINTS = (
    r"Traceback \(|Error|error|Exception|Interrupt|Killed|killed|Terminated|Watchdog|[Ss]ignal"
    r"|exitcode|fault|Abort|oom[-_]|OOM|TERM_|PBS:|ing training|\*\*\* SIG"
)
"""One of these is in every line that can begin or be a failure."""

# As Python, IPython and Rich print it.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)(?::| ─+╮)?$")
_GAVE_UP = r"oss is -?(?i:nan|inf), stopping training|nvalid loss, terminating training"
_EXCEPTION = re.compile(
    r"(?:[\w.]{0,200}(?:Error|Exception|Interrupt|Exit|Expired|Timeout|Iteration)(?:\(\w{1,99}\))?"
    r"|(?:\w{1,99}\.){1,12}[A-Z]\w{1,99})(?::|$)"
)
_CLASS = re.compile(r"(?:[A-Z][a-z]{1,20}){2,9}(?:: |$)")
_NOTICE = re.compile(
    r"Watchdog caught collective operation timeout|watchdog got stuck"
    r"|(?:slurmstepd\S{0,99}|\d\]) error: .{0,99}(?:\*\*\* (?:JOB|STEP) |oom[-_]kill)"
    r"|srun: error: .{0,200}(?:Killed|Terminated|Out Of Memory|Segmentation|Aborted|Bus error)"
    r"|^(?:Killed|Terminated|(?:Segmentation fault|Bus error|Aborted)(?: \(core dumped\))?)$"
    r"|: line \d{1,9}: {1,9}\d{1,9} (?:Killed|Terminated|Segmentation fault|Bus error|Aborted)"
    r"|Received (?:Signals\.)?\w{1,9} death signal|failed \(exitcode: -\d"
    r"|^Fatal Python error: |^terminate called after throwing|Out of memory: Killed process"
    r"|\*\*\* SIG[A-Z]{3,4} received"
    r"|exited on signal \d|^TERM_(?:MEMLIMIT|RUNLIMIT|OWNER)|PBS: job killed"
    rf"|Detected KeyboardInterrupt|{_GAVE_UP}"
)
_CAUSES: dict[Cause, re.Pattern[str]] = {
    "out-of-memory": re.compile(
        r"out of memory|outofmemory|\boom\b|oom_kill|memoryerror|resource_?exhausted|bad_alloc"
        r"|alloc_failed|can(?:no|')t alloc(?:ate memory|$)|memlimit|running low on memory"
    ),
    "failed-write": re.compile(
        r"no space left|quota exceeded|failed writing|write failed|unexpected pos \d"
        r"|read-only file system|file too large|error while serializing"
    ),
    "timeout": re.compile(
        r"operation timeout|collective timeout|watchdog got stuck|timed out (?:waiting|after)"
        r"|(?:socket|wait) timeout|monitoredbarrier"
    ),
    "killed": re.compile(
        r"keyboardinterrupt|cancelled at|killed|^terminated|: terminated|\d terminated"
        r"|death signal|signalexception|sig(?:kill|term|int|hup)|exitcode: -(?:9|15|2|1)\b"
        r"|^term_|preempt"
    ),
    "nonfinite": re.compile(_GAVE_UP),
}
_RELAYED = "ray.exceptions.RayTaskError("  # the worker's own exception follows it
# Python goes on after these.
_HARMLESS = re.compile(r"Exception ignored|--- Logging error ---|Exception in thread")
_WARNING = re.compile(r"[WIV]\d{4} \d\d:")
_RANK = re.compile(
    r"\[[Rr]ank ?(\d{1,6})\]|\[default(\d{1,6})\]|local_rank: (\d{1,6})|^ *(\d{1,6}): "
    r"|^\[(\d{1,6})\]"
)

_LONGEST_TEXT = 500
_LONGEST_TRACEBACK = 2000
_NEARBY = 50  # lines
_MOST = 100_000


class Failures:
    """Is shown each line that has a hint, and every line up to `open_until`."""

    def __init__(self) -> None:
        self._found: deque[Failure] = deque(maxlen=_MOST)
        self.open_until = 0  # the line up to which a traceback may still end
        self._open = 0
        self._fields = 0  # before the latest traceback, such as a time that each line may bear
        self._harmless_at = -9
        self._harmless = 0
        self._unnamed: Failure | None = None  # a traceback that has not come to its exception

    def found(self) -> list[Failure]:
        self._close()
        return sorted(self._found, key=lambda failure: failure.line)

    def see(self, raw: str, line: str, number: int) -> None:
        """Look at a line, given with and without its prefixes."""
        if number > self.open_until:
            self._close()
        line = line.rstrip()
        if opening := _TRACEBACK.search(line):
            self._open += 1
            self._fields = len(line[: opening.start()].split())
            self.open_until = number + _LONGEST_TRACEBACK
            # torch prints the traceback of what it has caught, as part of a warning.
            if number - self._harmless_at <= 1 or _WARNING.match(line):
                self._harmless += 1
            else:
                self._unnamed = Failure("traceback", opening[0], number, rank=rank_of(raw))
        elif _HARMLESS.search(line):
            self._harmless_at = number
        elif _NOTICE.search(line):
            self._add(raw, line, number)
        elif self._is_exception(line) or self._is_exception(line := self._unprefixed(line)):
            follows_one = bool(self._found) and number - self._found[-1].line < _NEARBY
            if self._harmless:
                self._harmless -= 1
            # Ray relays a worker's exception without the line that opens its traceback.
            elif self._open or (cause_of(line) != "traceback" and (": " in line or follows_one)):
                self._add(raw, line, number)
            self._open = max(0, self._open - 1)
            self.open_until = self.open_until if self._open else 0

    def _close(self) -> None:
        if self._unnamed:
            self._found.append(self._unnamed)
        self._open, self._harmless, self._unnamed = 0, 0, None

    def _unprefixed(self, line: str) -> str:
        is_prefixed = self._open and not line.startswith(" ")
        return "".join(line.split(maxsplit=self._fields)[self._fields :]) if is_prefixed else ""

    def _is_exception(self, line: str) -> bool:
        is_named = _EXCEPTION.match(line) or (self._open and _CLASS.match(line))
        return bool(is_named) and not line.startswith(_RELAYED)

    def _add(self, raw: str, line: str, number: int) -> None:
        text, self._unnamed = line.strip()[:_LONGEST_TEXT], None
        self._found.append(Failure(cause_of(line), text, number, rank=rank_of(raw)))


def rank_of(raw: str) -> int | None:
    """Return the rank that a line, with its prefixes, names as its own."""
    named = _RANK.search(raw, 0, _LONGEST_TEXT)
    return int(named[named.lastindex or 0]) if named else None


def cause_of(line: str) -> Cause:
    """Return what an exception's or a notice's line gives as the cause."""
    text = line[: 4 * _LONGEST_TEXT].lower()
    return next((cause for cause, sign in _CAUSES.items() if sign.search(text)), "traceback")
