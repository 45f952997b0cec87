"""The checkpoint file: a dict that `torch.load(weights_only=True)` reads, with a format version."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from truetally.errors import InputError
from truetally.recipes.batching import Place
from truetally.recipes.folders import write_atomically
from truetally.recipes.provenance import Provenance
from truetally.recording.tally import Tally

FORMAT = 1
FOLDER_BIT = 0x10


def refusal(path: Path, reason: str) -> InputError:
    """The error for a checkpoint that cannot be resumed."""
    return InputError(
        f"cannot resume from {path}: {reason}; "
        "choose another --save-dir, or pass --no-resume to start again and replace it"
    )


@dataclass(frozen=True)
class Checkpoint:
    """A run between two updates.

    `replicas` holds the `model`, `optimizer` and `scaler` of each rank under BMUF, and otherwise
    those that all ranks share. `batching` is a digest of the batches that `place` counts.
    `finished` says that the final validation is in `tally`.
    """

    provenance: Provenance
    place: Place
    batching: str
    finished: bool
    replicas: list[dict[str, Any]]
    averager: dict[str, Any] | None
    tally: dict[str, Any]
    best: dict[str, Any]

    def write(self, paths: Sequence[Path]) -> None:
        """Replace each of `paths` in turn."""
        first, *others = self.replicas
        content = {"format": FORMAT, **first, **vars(self), "replicas": others}
        content |= {"provenance": asdict(self.provenance), "place": asdict(self.place)}
        data = io.BytesIO()
        torch.save(content, data)
        for path in paths:
            write_atomically(path, data.getbuffer())

    @classmethod
    def read(cls, path: Path, provenance: Provenance) -> "Checkpoint":
        """Read a checkpoint that a run with this provenance can resume, or raise `InputError`."""
        try:
            checkpoint = cls._of(_load(path))
            # Better found now than once the run's own Tally has opened the log.
            Tally(sinks=[], distributed=False).load_state_dict(checkpoint.tally)
            reason = provenance.misfit(checkpoint.provenance)
        except InputError as error:
            reason = str(error)
        except (KeyError, TypeError) as error:
            reason = f"it is damaged ({error!r})"
        if reason:
            raise refusal(path, reason)
        return checkpoint

    @classmethod
    def _of(cls, content: Any) -> "Checkpoint":
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise InputError("it is not a checkpoint of `truetally train`")
        if content["format"] > FORMAT:
            raise InputError(
                f"it has format {content['format']} and this truetally reads up to {FORMAT}, "
                "so resuming takes an upgrade"
            )
        first = {name: content[name] for name in ("model", "optimizer", "scaler")}
        return cls(
            provenance=Provenance(**content["provenance"]),
            place=Place(**content["place"]),
            replicas=[first, *content["replicas"]],
            **{n: content[n] for n in ("batching", "finished", "averager", "tally", "best")},
        )


def saved_pieces(path: Path) -> list[str]:
    """The vocabulary in a checkpoint. It is empty if `Checkpoint.read` will refuse the file."""
    try:
        return [str(piece) for piece in _load(path)["provenance"]["vocabulary"]]
    except (InputError, LookupError, TypeError):
        return []


def _load(path: Path) -> Any:
    try:
        data = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    try:
        # `torch.load` ignores the archive's checksums, and would take a flipped bit for a weight.
        archive = zipfile.ZipFile(data)
        # For an entry that is marked as a folder, it gives uninitialised memory.
        folders = [entry for entry in archive.infolist() if entry.external_attr & FOLDER_BIT]
        intact = archive.testzip() is None and not folders
    except Exception:  # zipfile has many ways to fail on bytes that are not what they claim
        intact = False
    if not intact:
        raise InputError("it is damaged or cut short")
    try:
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)
    except Exception:  # as has the unpickler
        raise InputError("it is damaged, or not a checkpoint of `truetally train`") from None
