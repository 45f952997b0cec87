"""Python runs this as it starts, since the launcher has put its folder on `PYTHONPATH`.

It waits for the program to import torch. Until then it uses the standard library alone, and only
what Python 3.6 has: the command may start other interpreters than the one that trains.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SPOOL = os.environ.get("TRUETALLY_SPOOL", "")
_NEVER_LENT = "torch", "triton", "numba"  # the script would find them loaded, and use them
_LAUNCHERS_PATH = os.environ.get("TRUETALLY_PATH", "").split(os.pathsep)


class _AfterImport:
    """Calls a function once a module has run. To find a module is not yet to import it."""

    def __init__(self) -> None:
        self.waiting: "dict[str, Any]" = {}  # noqa: UP037

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            run = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                run(module)
                if module.__name__ in self.waiting:
                    _safely(module.__name__, self.waiting.pop(module.__name__))

            spec.loader.exec_module = exec_module
        return spec


class _Lender:
    """Finds truetally and what it needs in the launcher's Python, if this one lacks them."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("importlib"):
            frame = frame.f_back
        is_ours = frame.f_globals.get("__package__") or ""
        if name in _NEVER_LENT:
            return None
        if path is None and (frame.f_globals is globals() or is_ours.startswith("truetally")):
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, _LAUNCHERS_PATH)
        return None


def _install() -> None:
    sys.meta_path.append(_Lender())
    from truetally.launcher.inside import patches

    for name, function in patches.install(_SPOOL, lambda why: _leave("unwatched", why)).items():
        _AFTER_IMPORT.waiting[name] = function
        if name in sys.modules:
            _safely(name, _AFTER_IMPORT.waiting.pop(name))


def _safely(module: str, function: "Any") -> None:
    try:
        function()
    except Exception as error:
        _leave(
            "unwatched",
            f"In {sys.executable}, {module} was not watched, after {error!r}",
        )


def _file(suffix: str) -> str:
    return os.path.join(_SPOOL, ".".join([os.uname().nodename, str(os.getpid()), suffix]))


def _leave(suffix: str, text: str) -> None:
    """Leave a text for the launcher. Its folder is gone if this process has outlived it."""
    try:
        with open(_file(suffix), "wb") as file:
            file.write(text.encode("utf-8", "backslashreplace"))
    except OSError:
        return


def _leave_the_exception() -> None:
    """A rank has told of its own by now, without the secrets that only it knows."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, KeyboardInterrupt):
        # After an import that calls `eval`, Python would exit with 1, and not die of the signal.
        _leave("error", "KeyboardInterrupt")
    elif error is not None and not os.path.exists(_file("rank")):
        import traceback

        lines = traceback.format_exception(type(error), error, error.__traceback__)
        _leave("error", "".join(lines))


def _run_the_hidden_one() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if _SPOOL:
        _AFTER_IMPORT = _AfterImport()
        _AFTER_IMPORT.waiting["torch"] = _install
        sys.meta_path.insert(0, _AFTER_IMPORT)
        atexit.register(_leave_the_exception)
    _run_the_hidden_one()
