"""Whether a rank that records nothing can trust its `state_dict`, which it cannot ask the others.

A rank that does record is taken to do so when the others do, and so can see for itself.
"""

import traceback

from truetally.errors import warn

# Seconds after a flush or a load in which a save is taken to follow it, with no training between.
STRAIGHT_AFTER = 1.0


def warn_if_partial(
    rank: int, unshared: bool, has_recorded: bool, equalled_by: str, seconds: float
) -> None:
    """Warn if this rank's state lacks the others'. `equalled_by` last made them equal."""
    if unshared:
        warn(
            f"state_dict() on rank {rank} lacks what other ranks have recorded since the "
            "last flush; call share() on every rank first"
        )
    elif not has_recorded and _may_lack(equalled_by, seconds):
        warn(
            f"rank {rank} has recorded nothing, and its state_dict() lacks whatever other "
            "ranks have since the last flush; to save it, call share() on every rank first"
        )


def _may_lack(equalled_by: str, seconds: float) -> bool:
    """Tell whether the others may have recorded in the seconds since this call, or since none."""
    if equalled_by == "share" or (equalled_by and seconds <= STRAIGHT_AFTER):
        return False
    # A distributed checkpoint asks every rank, even to load, so one that has recorded will warn.
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return not any(name.startswith("torch.distributed.checkpoint") for name in modules)
