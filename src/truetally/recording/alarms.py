"""A Tally's live watch: who is told of its alarms, and which of them stop the run."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from truetally.errors import GuardError, printable, reraise_interruption, warn
from truetally.recording.outputs import Outputs
from truetally.report import Report
from truetally.report.finding import Finding

if TYPE_CHECKING:
    from truetally.analysis.live import Watch

Stop = bool | str | Iterable[str]


class Alarms:
    """Every rank judges the same windows, so all stop at the same flush."""

    def __init__(self, outputs: Outputs, stop: Stop) -> None:
        from truetally.analysis import live  # `import truetally` does without the rules

        self._outputs, self._new = outputs, live.Watch
        self.watch: Watch = live.Watch()
        self._stops: dict[object, bool | frozenset[str]] = {None: kinds_to_stop(stop)}
        self._fatal: list[Finding] = []
        self._is_broken = False

    def ask(self, asker: object, stop: Stop) -> None:
        """Stop on these findings too, until `asker` says otherwise, and never be silent."""
        self._stops[asker], self._outputs.is_silent = kinds_to_stop(stop), False

    @property
    def may_stop(self) -> bool:
        """Whether anyone has asked to stop on anything."""
        return any(self._stops.values())

    def resume(self, is_same_run: bool) -> None:
        """Forget the curves, whose later windows a loaded state supersedes."""
        self.watch = self._new(self.watch.judge if is_same_run else None)

    def take(self, report: Report, speaks: bool) -> None:
        """Judge a window. Only the rank that `speaks` tells of what it brings."""
        try:
            brought = self.watch.take(report)
        except Exception as error:
            reraise_interruption(error)
            brought, is_news, self._is_broken = [], not self._is_broken, True
            if is_news:
                warn(f"the live watch failed at step {report.step}: {error!r}; training goes on")
        for finding in brought:
            if any(_is_fatal(finding, stop) for stop in self._stops.values()):
                self._fatal.append(finding)
            if speaks:
                self._outputs.announce(finding)
        for finding in self.watch.judge.pop_unwatched() if speaks else ():
            self._outputs.mention(finding)

    def stop_if_due(self) -> None:
        """Raise for what the last window brought, if the user has asked for that."""
        if self._fatal:
            fatal, self._fatal = self._fatal, []
            raise GuardError("\n".join(printable(str(finding)) for finding in fatal))


def kinds_to_stop(stop: Stop) -> bool | frozenset[str]:
    """Check the option `stop`. A kind that is misspelt would never stop anything."""
    if stop is None or isinstance(stop, int):
        return bool(stop)
    from truetally.analysis.checks import LIVE_KINDS

    kinds = frozenset([stop] if isinstance(stop, str) else stop)
    for kind in kinds - set(LIVE_KINDS):
        raise ValueError(f"stop= cannot stop on {kind!r}; the kinds are {', '.join(LIVE_KINDS)}")
    return kinds


def _is_fatal(finding: Finding, stop: bool | frozenset[str]) -> bool:
    from truetally.analysis.certainty import RULES

    if isinstance(stop, bool):
        return stop and finding.severity == "error"
    # Of a kind that can be an error, a warning says that the run may yet recover.
    return finding.kind in stop and (finding.severity == "error" or finding.kind not in RULES)
