"""The lines of a log as people keep it, and a count of those that had to be skipped."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from truetally import limits
from truetally.errors import warn
from truetally.files import READ_ERRORS, unreadable

# Large blocks are quick, and they grow with the log so that a short one takes little memory.
_BLOCK, _LARGEST_BLOCK = 1 << 16, 1 << 21
_SHORT_ENOUGH = 8 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
# What torchrun, mpirun, srun and Ray put before a rank's output.
# Other words in brackets, as in "[step 50]" and "[val 3]", are part of the row.
_PROCESS = "rank|r|default|gpu|cuda|device|worker|node|host|proc|process|pid|task|trainer"
_RANK = re.compile(
    rf"(?: {{0,8}}(?:\[(?:{_PROCESS})? ?"
    r"\d{1,6}\]:?|\[\d+,\d+\]<std...>:|\d{1,6}: "
    r"|\([^()]{0,99}pid=\d{1,9}[^()]{0,40}\)) ?){1,3}"
)
_PROGRESS_BAR = re.compile(r"\d%\||\d(?:it/s|s/it)[],]")


class Damage:
    """Counts what was skipped in one file. `excess` tells of the first line beyond a limit."""

    def __init__(self, file: Path, unit: str = "line") -> None:
        self.file, self._unit = file, unit
        self.count = 0
        self._first = 0
        self.excess = ""
        self._redrawn: list[np.ndarray] = []

    def redrawn(self, number: int, text: str) -> str:
        """Return a text, from line `number` on, with each return as the end of a line."""
        text = text.replace("\r\n", "\n")
        if "\r" not in text:
            return text
        characters = np.frombuffer(text.encode(errors="replace"), np.uint8)
        ends = characters[(characters == ord("\r")) | (characters == ord("\n"))]
        self._redrawn.append(number + np.flatnonzero(ends == ord("\r")))
        return text.replace("\r", "\n")

    def in_an_editor(self, number: int) -> int:
        """Return a line's number among those that end in a line feed, as `grep -n` gives it."""
        return number - sum(int(ends.searchsorted(number)) for ends in self._redrawn)

    def note(self, number: int, excess: str = "") -> None:
        self.count += 1
        self._first = min(self._first or number, number)
        self.excess = self.excess or (
            excess and f"{self._unit} {self.in_an_editor(number)} {excess}"
        )

    def add(self, other: "Damage") -> None:
        if other.count:
            self.note(other._first)
            self.count += other.count - 1

    def warn(self) -> None:
        if self.count:
            warn(
                f"{self.file}: skipped {self.count} damaged {self._unit}(s), "
                f"the first at {self._unit} {self.in_an_editor(self._first)}"
                f"{self.excess and f'; {self.excess}'}"
            )


class Block(NamedTuple):
    """Whole lines, from line `number` on. Only a file's last line may lack its line feed."""

    number: int
    text: str


def blocks(text: TextIO, damage: Damage) -> Iterator[Block]:
    """Yield a text in blocks, without colour codes. A line beyond the limit comes out blank.

    The return that redraws a progress bar ends a line too, if the text has `newline=""`.
    """
    longest, excess = _line_limit(damage.file)
    number, so_far = 1, 0
    try:
        while block := text.read(min(max(_BLOCK, so_far // 8), _LARGEST_BLOCK)):
            so_far += len(block)
            rest = text.readline(longest)
            if len(rest) == longest:
                while rest and not rest.endswith(("\n", "\r")):
                    rest = text.readline(_BLOCK)
                block = damage.redrawn(number, block)
                damage.note(number + block.count("\n"), excess)
                block, rest = block[: block.rfind("\n") + 1], "\n"
            block = damage.redrawn(number, block + rest)
            block = block.replace("\N{NO-BREAK SPACE}", " ")  # from a log that was pasted
            yield Block(number, _COLOUR.sub("", block) if "\x1b" in block else block)
            number += block.count("\n")
    except READ_ERRORS as error:
        if number == 1:
            raise
        # As when a job dies while it compresses its log: what came before is still good.
        warn(f"{unreadable(damage.file, error)}; only its first {number - 1:,} lines are used")


def numbered(source: Iterable[Block]) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank with its number, and with its line feed if it has one."""
    for first, text in source:
        *ended, last = text.split("\n")
        for number, line in enumerate(ended, first):
            if line and not line.isspace():
                yield number, line + "\n"
        if last.strip():
            yield first + len(ended), last


def _line_limit(file: Path) -> tuple[int, str]:
    """Return the longest line to hold, so that a small file cannot fill the memory, and why."""
    longest, advice = limits.LINE_BYTES, ""
    if os.path.isfile(file):
        unpacked = max(_SHORT_ENOUGH, limits.LINE_GROWTH * os.path.getsize(file))
        if unpacked < longest:
            longest, advice = unpacked, " for a gzipped file of this size; unpack it first"
    return longest, f"is longer than the limit of {longest:,} characters{advice}"


def plain(line: str) -> str:
    """Return a line without its rank's prefix and its line feed.

    >>> plain("[rank3]: step,loss")
    'step,loss'
    """
    prefix = _RANK.match(line)
    return line[prefix.end() if prefix else 0 :].removesuffix("\n")


def is_chatter(line: str) -> bool:
    """Say whether a plain line is blank or a progress bar, so that skipping it loses nothing."""
    if "%|" in line or "it/s" in line or "s/it" in line:
        return _PROGRESS_BAR.search(line) is not None
    return not line.strip()
