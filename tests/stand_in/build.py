"""Compiles `device.cpp` against the installed torch, once for each version of either."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")


class Unavailable(Exception):
    """Says why this machine cannot have the stand-in."""


def library():
    """Return the path of the shared library."""
    if torch.backends.cuda.is_built() or sys.platform != "linux":
        raise Unavailable("the stand-in for CUDA needs a CPU build of torch on Linux")
    import fcntl

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "truetally-tests")
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    built = cache / f"stand_in-{torch.__version__}-{digest}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all come here at once
        if not built.exists():
            _compile(built)
    return built


def _compile(built):
    if not shutil.which("g++"):
        raise Unavailable("the stand-in for CUDA needs g++")
    home, partial = Path(torch.__file__).parent, built.with_suffix(".partial")
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", SOURCE, "-o", partial]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    command += ["-isystem", home / "include", "-L", home / "lib", "-ltorch_cpu", "-lc10"]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode:
        errors = [line for line in compiler.stderr.splitlines() if "error" in line]
        raise Unavailable(
            f"the stand-in does not build for torch {torch.__version__}: {errors[:5]}"
        )
    partial.rename(built)
