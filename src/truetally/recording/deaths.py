"""Records the exception that ends a run, on whichever rank it comes, and has it told once."""

import time
import traceback
from contextlib import suppress

from truetally.distributed.exchange import joined_distributed
from truetally.recording.outputs import Outputs
from truetally.runlog import Failure, Position
from truetally.runlog.launches import as_error
from truetally.runlog.writer import append_failure

_ECHO_SECONDS = 2.0  # for the rank whose death this one has only noticed to speak first


def failure_of(error: BaseException, outputs: Outputs, step: int, rank: int | None) -> Failure:
    """Describe an exception, without the run's secrets."""
    from truetally.analysis.stalls import place_of
    from truetally.importers.failures import cause_of

    lines = traceback.format_exception_only(error)
    text = next((line for line in lines if not line.startswith(" ")), lines[-1])
    text = outputs.record.hide(" ".join(text.split()))
    frames = traceback.walk_tb(error.__traceback__)
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    where = outputs.record.hide(place_of(stack).line) if stack else ""
    # Only its class can say that an exception stands for a signal. Its text may have any word.
    if (cause := cause_of(text)) == "killed":
        cause = cause_of(type(error).__name__)
    return Failure(cause, text, 0, step, rank, where)


def tell(failure: Failure, outputs: Outputs, flushed: Position | None, is_first: bool) -> None:
    """Log a failure, and alert the sinks unless another rank has.

    Each rank speaks for itself, as a launcher may kill the first before that learns of anything.
    """
    from truetally.analysis.checks.ending import died

    finding = died([failure], f"after step {failure.step:,}" if failure.step else "at its start")
    can_alert = outputs.can_alert_anywhere and not failure.is_interruption
    if can_alert and failure.is_echo:
        time.sleep(_ECHO_SECONDS)
    is_news = can_alert
    if outputs.folder is not None:
        with suppress(OSError):
            is_news = append_failure(outputs.folder, flushed, as_error(failure), can_alert)
    is_news = is_news and (
        failure.rank is None or _is_first_in_the_store(failure, outputs, flushed)
    )
    if not failure.is_interruption:
        outputs.alert(finding, anywhere=is_news, trackers=is_first)


def _is_first_in_the_store(failure: Failure, outputs: Outputs, flushed: Position | None) -> bool:
    """For ranks that share no folder."""
    with suppress(Exception):
        if joined_distributed() is not None and flushed is not None:
            from truetally.distributed import c10d

            return bool(c10d.default_store().add(f"truetally/died/{flushed.branch}", 1) == 1)
    return outputs.folder is not None or failure.rank == 0 or not failure.is_echo
