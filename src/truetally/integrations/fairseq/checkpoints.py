"""Reads the metrics out of a fairseq checkpoint, without fairseq and without the file's code.

A checkpoint pickles its configuration too, in classes of argparse, OmegaConf and fairseq, which
`torch.load(weights_only=True)` refuses. Here each class that a tensor or an array does not need
is replaced by one that does nothing.
"""

import os
import pickle
import zipfile
from types import SimpleNamespace
from typing import Any

from truetally.errors import InputError

_NEEDED = {
    "_codecs": {"encode"},
    "collections": {"OrderedDict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor", "_rebuild_tensor_v2"},
}


class _Inert:
    """Takes whatever a pickle does to build an object, and keeps none of it."""

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _NEEDED.get(module, ()) else _Inert


_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def saved_metrics(path: str | os.PathLike[str]) -> Any:
    """Return `checkpoint["extra_state"]["metrics"]`, or raise `InputError`."""
    import torch

    path = os.fspath(path)
    try:
        zipped = zipfile.is_zipfile(path)
        if zipped:
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")  # which torch would load
        # Mapping the file leaves the model's weights on the disk.
        checkpoint = torch.load(path, "cpu", _PICKLE, weights_only=False, mmap=zipped)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path} is not a checkpoint that can be read: {cause}") from None
    extra = checkpoint.get("extra_state") if isinstance(checkpoint, dict) else None
    if not isinstance(extra, dict) or "metrics" not in extra:
        raise InputError(
            f"{path} holds no metrics: fairseq keeps them in ['extra_state']['metrics']"
        )
    return extra["metrics"]
