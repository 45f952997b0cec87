"""What the Numba kernels share: a cache that ranks can use at once, and threads that survive forks.

Importing this module does not load Numba. Decorating a function with `kernel` does. Numba's private
names stand here alone.
"""

import functools
import hashlib
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

from truetally.private import Private

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_PACKAGE = Path(__file__).parent
_may_compile = ContextVar("may_compile", default=True)

_NO_CACHE = "kernels are compiled anew in each process"
_DISPATCHER = "numba.core.dispatcher.Dispatcher"
_CACHE_FILES = Private(_DISPATCHER, "_cache._cache_file", _NO_CACHE)
_CACHE_FOLDER = Private(_DISPATCHER, "_cache.cache_path", _NO_CACHE)
_DUMPS = Private("numba.core.serialize", "dumps", _NO_CACHE)
_CACHE = Private(_DISPATCHER, "_cache")
_CPU_TARGET = Private("numba.core.registry", "cpu_target")
_CODEGEN = Private("numba.core.registry.CPUTarget", "target_context.codegen")
_MAGIC_TUPLE = Private("numba.core.codegen.CPUCodegen", "magic_tuple")


class NotCached(Exception):
    """Under `cached_only`, a kernel would have had to be compiled."""


def kernel(**options: Any) -> Callable[[_Function], _Function]:
    """Return a decorator like `numba.njit(nogil=True, cache=True, **options)`.

    Numba chooses the cache folder: `NUMBA_CACHE_DIR`, else beside the source, else in the user's
    home. If none can be written, or a file in it is damaged, the kernel is just compiled again.
    """

    def decorate(function: _Function) -> _Function:
        import numba

        compile = numba.njit(nogil=True, **options)
        compiled: Any = compile(function)
        if compiled is function or _keep_in_files(compiled, function):  # it is, with the JIT off
            return cast(_Function, compiled)
        compiled = compile(function)  # without Numba's own store, which ranks cannot share
        if (cache := _CACHE.of(compiled)) is not None:
            cache.load_overload = lambda *_: _missed()
        return cast(_Function, compiled)

    return decorate


def _keep_in_files(compiled: Any, function: Callable[..., Any]) -> bool:
    try:
        compiled.enable_caching()
    except (RuntimeError, OSError):
        return False
    if _CACHE_FILES.of(compiled) and (folder := _CACHE_FOLDER.of(compiled)) and _DUMPS.get():
        compiled._cache._cache_file = _Files(Path(folder), function)
        return True
    return False


def cpu_features() -> str:
    """Return the features that Numba compiles for, such as "+avx2,-avx512bw", or else none."""
    codegen = _CODEGEN.of(_CPU_TARGET.get())
    magic_tuple = codegen and _MAGIC_TUPLE.of(codegen())
    return str(magic_tuple()[2]) if magic_tuple else ""


@contextmanager
def cached_only() -> Iterator[None]:
    """Make a kernel that this thread calls raise `NotCached` rather than be compiled."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def _missed() -> None:
    if not _may_compile.get():
        raise NotCached


class _Files:
    """One kernel's compiled variants, each in a file that is named for all it depends on.

    Numba's own store numbers its files through an index, so ranks that compile different variants
    at once can be handed each other's code. It also misses changes to a callee in another module.
    """

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        import numba

        source = Path(function.__code__.co_filename)
        inside = source.parent != _PACKAGE and source.is_relative_to(_PACKAGE)
        tree = _PACKAGE / source.relative_to(_PACKAGE).parts[0] if inside else source
        self._folder = folder
        self._stem = f"{source.stem}.{function.__qualname__.replace('<locals>.', '')}"
        self._edition = _digest(_source_digest(tree), numba.__version__)

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return _missed()

    def save(self, key: object, data: object) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            try:
                draft.write_bytes(_DUMPS.get()(data))
                draft.replace(self._path(key))
            finally:
                draft.unlink(missing_ok=True)
            for path in self._folder.glob(f"{self._stem}-*.kernel"):
                if self._edition not in path.name:
                    path.unlink()

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._stem}-*.kernel"):
            path.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        # The key holds the argument types, the processor, the bytecode and any closure's values.
        return self._folder / f"{self._stem}-{self._edition}-{_digest(key)}.kernel"


@functools.cache
def _source_digest(tree: Path) -> str:
    files = sorted(tree.rglob("*.py")) if tree.is_dir() else [tree]
    return _digest(*(file.read_bytes() for file in files))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def thread_count() -> int:
    """Return `OMP_NUM_THREADS`, which torchrun sets for each rank, or else the usable cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[_Job], _Result], jobs: Iterable[_Job], threads: int
) -> Iterator[_Result]:
    """Yield `function(job)` in order, taking only a few jobs ahead. One thread means the caller's.

    Numba's `parallel=True` is no substitute: it changes torch's thread count and kills a forked
    child.

    >>> list(map_in_threads(abs, [-1, 2, -3], threads=2))
    [1, 2, 3]
    """
    if threads <= 1:
        yield from map(function, jobs)
        return
    pending: deque[Future[_Result]] = deque()
    try:
        for job in jobs:
            pending.append(_pool(threads, os.getpid()).submit(function, job))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.lru_cache(maxsize=4)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return a pool of this process's own: a forked child inherits pools without their threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="truetally")
