"""A run's record in words, with which `show` and the page lead."""

import time

from truetally.analysis.finding import counted, duration, time_of_day
from truetally.runlog import Run
from truetally.runlog.launches import longest_silence

_PACE_WINDOWS = 50  # the latest, from which the time left is reckoned
_ENDINGS = {"killed": "killed, unless this is a copy of a log that went on"}


def record_of(run: Run) -> list[tuple[str, str]]:
    """Return a label and a text for each thing that the log says of its run, the settings aside.

    >>> record_of(Run([], origin={"commit": "0123abcd" * 5, "dirty": True}, ending="failed"))
    [('ending', 'failed'), ('commit', '0123abcd0123, with changes')]
    """
    origin = run.origin
    commit, ranks, device = (origin.get(name) for name in ("commit", "world_size", "device"))
    versions = origin.get("versions")
    rows = {
        "ending": _ending(run),
        "time": _time(run),
        "command": origin.get("command"),
        "commit": commit and str(commit)[:12] + ", with changes" * bool(origin.get("dirty")),
        "seed": origin.get("seed"),
        "ranks": ranks
        and f"{ranks} ({device})" + f", from {origin.get('host')}" * ("host" in origin),
        "versions": isinstance(versions, dict)
        and ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    return [(k, str(v)) for k, v in rows.items() if v is not None and v is not False and v != ""]


def seconds_left(run: Run) -> float | None:
    """Return how long the planned steps will take at the latest pace, evaluations included."""
    if run.ending != "running" or not len(run) or not run.planned_steps:
        return None
    latest = run[-_PACE_WINDOWS:]
    # The first window holds the start-up, so it counts only while there is no other.
    before = latest[0].step if len(latest) > 1 else 0
    steps, seconds = latest[-1].step - before, sum(r.seconds for r in latest[1:] or latest)
    if steps <= 0 or not seconds or run.steps_back:
        return None
    return max(0, run.planned_steps - latest[-1].step) * seconds / steps


def silence(run: Run) -> str | None:
    """Return for how long a live run has logged nothing, if that is longer than it should be."""
    if run.ending != "running" or not len(run) or run.times[-1] is None:
        return None
    seconds = time.time() - run.times[-1]
    return duration(seconds) if seconds > longest_silence(max(r.seconds for r in run)) else None


def _ending(run: Run) -> str | None:
    if run.ending == "unknown":
        return None
    text = _ENDINGS.get(run.ending, run.ending)
    if len(run) and run.planned_steps:
        text += f"; {run.source.step_unit} {run[-1].step:,} of {run.planned_steps:,}"
    if run.ending == "running" and any(f.kind == "stalled" and f.is_alarm for f in run.noted):
        return f"{text}, and stalled"
    if silent := silence(run):
        return f"{text}, and silent for {silent}"
    return text if (left := seconds_left(run)) is None else f"{text}, about {duration(left)} left"


def _time(run: Run) -> str | None:
    if not len(run) or not run.exact or run.times[0] is None or run.times[-1] is None:
        return None
    began, spent = run.times[0] - run[0].seconds, sum(report.seconds for report in run)
    resumes = f", {counted(len(run.restarts), 'resume')}" if run.restarts else ""
    span = f"{time_of_day(max(began, 0))} to {time_of_day(run.times[-1])}"
    return f"{span} ({duration(spent)} of running{resumes})"
