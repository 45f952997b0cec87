"""Statistics that wait on a device until the flush."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from truetally.states import Invalid, State

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


__all__ = ["Deferred"]


class Deferred:
    """A state-to-be, held in small tensors. `Tally.add` takes one in place of a state.

    It is immutable, like a state, and none of its methods may wait for the device.
    """

    kind: str

    def tensors(self) -> Sequence["Tensor"]:
        """Return what `settle` needs, in dtypes that NumPy has."""
        raise NotImplementedError

    def merge_key(self) -> Hashable:
        """Return a key that is equal for those that `then` can merge."""
        return type(self), *((t.device, t.dtype, t.shape) for t in self.tensors())

    def then(self, later: Any) -> "Deferred":
        """Merge, on the device, with a later one of the same `merge_key`."""
        raise NotImplementedError

    def settle(self, arrays: Sequence["NDArray[Any]"]) -> State:
        """Build the state from the host's copies of `tensors()`."""
        raise NotImplementedError


def unreadable(arrays: Sequence[Any]) -> Invalid | None:
    """Return what stands in for a state whose tensors did not all reach the host."""
    errors = [array for array in arrays if isinstance(array, Exception)]
    return Invalid(f"its tensors could not be read: {errors[0]}") if errors else None
