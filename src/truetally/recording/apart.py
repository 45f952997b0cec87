"""A Tally for one of several ranks that never exchange: another process merges their states."""

from truetally.distributed.exchange import joined_distributed
from truetally.recording.observations import Observations
from truetally.recording.tally import TALLIES, Tally


class ApartTally(Tally):
    """It knows its true rank, and is never flushed."""

    _place = 0, 1

    def __init__(self) -> None:
        super().__init__(sinks=[], distributed=False, stall_after=None)
        del self._ending  # which would flush it as the program ends

    @property
    def rank(self) -> int:
        return self._locate()[0]

    @property
    def world_size(self) -> int:
        return self._locate()[1]

    def hand_over(self) -> Observations:
        """Give away all that is recorded, without waiting. Replicas' states are still apart."""
        return self._scopes.observations.detach()

    def _locate(self) -> tuple[int, int]:
        if dist := joined_distributed():  # and the place is kept when the group is destroyed
            self._place = dist.get_rank(), dist.get_world_size()
        return self._place


def is_any_other_open() -> bool:
    """Tell whether the program has a Tally of its own."""
    return not all(isinstance(tally, ApartTally) for tally in TALLIES)
