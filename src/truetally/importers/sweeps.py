"""Finds and reads all the runs beneath a folder, each from its best log."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from truetally.errors import InputError
from truetally.importers.folders import entries_of, is_usual, logs_in
from truetally.importers.reader import read_all
from truetally.runlog.run import Run

_DEEPEST = 8
_TEXT = re.compile(r".*\.(log|out|txt|csv|tsv|json|jsonl|ipynb|wandb)(\.gz)?")
# Below the top folder most such files are data, which may be very large.
_NAMED_AS_A_LOG = re.compile(
    r"\.(log|out|wandb)\b|log(?![a-z]{2})|result|summary|metric|history|progress|scalars"
)
_NO_RUNS = re.compile(r"checkpoint-\d+|latest-run|__pycache__|node_modules|site-packages")
_OF_A_RUN = (".hydra", "hparams.yaml", "args.yaml")

Named = tuple[str, Run]


@dataclass
class Search:
    """Reads with the `step` and `loss` of `read`. `skipped` says what could not be read."""

    step: str | None = None
    loss: str | None = None
    skipped: list[InputError] = field(default_factory=list)

    def runs(self, path: Path, depth: int = 0) -> Iterator[Named]:
        """Yield each run at or beneath a path, with a path that names it."""
        try:
            entries = entries_of(path) if os.path.isdir(path) else None
        except InputError as error:
            self.skipped.append(error)
            return
        if entries is None:
            yield from self._read(path, path)
            return
        folders = [e for e in entries if os.path.isdir(e) and not _NO_RUNS.fullmatch(e.name)]
        below = (run for e in folders if depth < _DEEPEST for run in self.runs(e, depth + 1))
        logs = [log for log in logs_in(path, entries) if is_usual(log) and log.suffix != ".wandb"]
        logs = logs or [*path.glob("*.wandb")] * ("run-" in path.name)
        files = [e for e in entries if _TEXT.fullmatch(e.name) and os.path.isfile(e)]
        files = [file for file in files if not depth or _NAMED_AS_A_LOG.search(file.name)]
        if logs:
            yield from (own := self._read(logs[0], path))
            # Beneath a run lie its other tools' logs. The top folder may be a sweep's as well.
            formats = {run.source.format for _, run in own if not logs[0].is_dir()}
            if not depth and (formats or not own):
                yield from (n for n in below if n[1].source.format in formats or not own)
        elif any(os.path.exists(path / name) for name in _OF_A_RUN) or (depth and len(files) == 1):
            yield from self._of_one_job(path, list(below), files)
        else:
            yield from below
            yield from (run for file in files for run in self._read(file, file))

    def _of_one_job(self, folder: Path, below: list[Named], files: list[Path]) -> list[Named]:
        """A job may have several loggers, and only what it printed may tell that it died."""
        below.sort(key=lambda named: not named[1].exact)
        best = [run for _, run in below if run.source.format == below[0][1].source.format]
        skipped = len(self.skipped)
        printed = [n for file in files for n in self._read(file, file if files[1:] else folder)]
        if len(best) == 1:
            del self.skipped[skipped:]
            if best[0].ending == "unknown" and printed:
                best[0].ending = printed[0][1].ending
            return below[:1]
        if not (below or printed or self.skipped[skipped:]):
            self.skipped.append(InputError(f"{folder} has settings and no log"))
        return below + printed

    def _read(self, log: Path, name: Path) -> list[Named]:
        """A run that was started again with the same settings replaces the earlier attempt."""
        try:
            every = read_all(log, step=self.step, loss=self.loss)
        except InputError as error:
            self.skipped.append(error)
            return []
        runs = {(run.source.name, repr(run.config)): run for run in every}.values()
        if len(runs) == 1 or not any(run.source.name or run.config for run in every[:-1]):
            return [(str(name), every[-1])]
        return [(f"{name}#{run.source.name or run.source.index}", run) for run in runs]
