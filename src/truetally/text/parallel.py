"""Reads files of hypotheses and references side by side, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from truetally.errors import InputError, warn
from truetally.text.doubts import doubts_about_accents, doubts_about_file
from truetally.text.files import STDIN, stream_lines
from truetally.text.metric import TextMetric
from truetally.text.segments import FIRST_BATCH, SUBWORDS, Batch


class _File:
    """A file's lines, and what is needed to explain a wrong number of them."""

    def __init__(self, path: str | None) -> None:
        self.name = STDIN if path is None else path
        self.lines = 0
        self.last_filled = 0
        self.first_line = ""
        self._stream = stream_lines(path)

    def take(self, size: int) -> list[str]:
        lines = list(islice(self._stream, size))
        if lines and not self.lines:
            self.first_line = lines[0]
        filled = next((n for n in range(len(lines), 0, -1) if lines[n - 1].strip()), 0)
        self.last_filled = self.lines + filled if filled else self.last_filled
        self.lines += len(lines)
        return lines


@dataclass(frozen=True)
class ParallelFiles:
    """Files whose lines go together. A system of `None` is standard input.

    With `num_refs` above 1, each reference line holds that many references, with tabs between.
    """

    systems: Sequence[str | None]
    references: Sequence[str]
    num_refs: int = 1
    remove_subwords: str | None = None

    def batches(self, warn_for: Sequence[TextMetric] = ()) -> Iterator[list[Batch]]:
        """Yield the same segments from every system. Warn of text that is unfit for `warn_for`."""
        files = [_File(path) for path in (*self.systems, *self.references)]
        n_systems, size = len(self.systems), FIRST_BATCH
        while True:
            done, taken = files[0].lines, [file.take(size) for file in files]
            if len({file.lines for file in files}) > 1:
                raise _unequal(files, n_systems)
            if not taken[0]:
                if not done:
                    raise InputError(f"{files[0].name} is empty: there is nothing to score")
                return
            columns = [
                (index, self._cleaned(column))
                for index, (file, lines) in enumerate(zip(files, taken, strict=True))
                for column in ([lines] if index < n_systems else self._columns(file, lines, done))
            ]
            if warn_for and not done:
                named = {files[index].name: lines for index, lines in columns}
                doubts = list(doubts_about_accents(named))
                for name, lines in named.items():
                    doubts += doubts_about_file(warn_for, name, lines, name in self.references)
                for doubt in doubts:
                    warn(doubt)
            texts = [lines for _, lines in columns]
            references = list(chain.from_iterable(zip(*texts[n_systems:], strict=True)))
            nrefs = np.full(len(taken[0]), len(texts) - n_systems, np.int64)
            systems = [Batch(lines, references, nrefs) for lines in texts[:n_systems]]
            yield systems
            size = min(batch.next_size() for batch in systems)

    def _columns(self, file: _File, lines: list[str], done: int) -> list[Sequence[str]]:
        if self.num_refs == 1:
            return [lines]
        rows = [line.split("\t") for line in lines]
        for number, row in enumerate(rows, start=done + 1):
            if len(row) != self.num_refs:
                raise InputError(
                    f"{file.name}, line {number}: --num-refs is {self.num_refs}, "
                    f"but tabs divide the line into {len(row)}"
                )
        return list(zip(*rows, strict=True))

    def _cleaned(self, lines: Sequence[str]) -> list[str]:
        stripped = map(str.rstrip, lines)
        scheme = self.remove_subwords
        return list(map(SUBWORDS[scheme], stripped) if scheme else stripped)


def _unequal(files: list[_File], n_systems: int) -> InputError:
    for file in files:
        while file.take(FIRST_BATCH):
            pass
    reference = files[n_systems]
    system = next((f for f in files[:n_systems] if f.lines != reference.lines), files[0])
    reference = next(f for f in files[n_systems:] if f.lines != system.lines)
    shorter, longer = sorted((system, reference), key=lambda file: file.lines)
    if not shorter.lines:
        cause = f"{shorter.name} is empty"
    elif reference.first_line.count("\t") + 1 == system.lines > 1:
        cause = (
            "the references look transposed, with a column for each hypothesis; "
            "put one segment on each line, and each set of references in its own file"
        )
    elif longer.last_filled <= shorter.lines:
        cause = f"the surplus lines at the end of {longer.name} are blank"
    elif longer is reference and reference.lines % system.lines == 0:
        cause = (
            f"if it holds {reference.lines // system.lines} references for each hypothesis, "
            "put each set in its own file"
        )
    else:
        cause = "each hypothesis needs its reference on the same line"
    return InputError(f"{_length(system)} but {_length(reference)}: {cause}")


def _length(file: _File) -> str:
    return f"{file.name} has {file.lines:,} line{'s' * (file.lines != 1)}"
