"""Who takes part in an exchange, and what each rank called last."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from truetally.distributed.schedule import Schedule
from truetally.errors import ExchangeError

_RANKS_NAMED = 8


@dataclass
class Roster:
    """The ranks that flush together. `members` gives their ranks in the whole world."""

    members: Sequence[int]
    rank: int
    timeout: float
    schedule: Schedule = field(default_factory=Schedule)

    def absence(self, ranks: Sequence[int]) -> ExchangeError:
        """Return the error for ranks that did not come."""
        named = []
        for rank in ranks:
            steps = [step for first, _, step in self.schedule.calls if first <= rank]
            last = f"last flushed at step {steps[-1]}" if steps else "has yet to flush"
            alias = "" if self.members[rank] == rank else f"{self.members[rank]} of the world; "
            named.append(f"{rank} ({alias}{last})")
        return unreachable(f"Nothing came from {listed(named)}." if ranks else "")


def unreachable(cause: str) -> ExchangeError:
    """Return the error for a collective that did not complete."""
    return ExchangeError(
        f"the ranks could not exchange: one has died, or did not call flush() in time. {cause} "
        "A Tally's peek() and state_dict() still hold its window."
    )


def listed(ranks: Sequence[str]) -> str:
    """Name the first few of these ranks, or spans of ranks."""
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    plural = len(ranks) > 1 or not ranks[0][0].isdigit()
    return f"rank{'s' * plural} {', '.join(ranks[:_RANKS_NAMED])}{more}"
