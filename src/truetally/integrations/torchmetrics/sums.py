"""A metric's states after some batches, and how they add: alike for tensors and for arrays."""

from typing import Any, NamedTuple

# Beside the metric's states. Whether scores are logits is known only of all the data together, so
# the states take doubtful ones as probabilities, and `AS_LOGITS + state` holds what logits add.
LOGITS = "scores outside [0, 1]"
AS_LOGITS = "as logits: "
NANS = "scores that are NaN"


class Sums(NamedTuple):
    """`origins["sum_x"]` is a value c for which `sum_x` holds Σ (x − c), and `sum_squared_x` holds
    Σ (x − c)². A variance is the same about any c, and about 0 it can cancel to nothing.
    """

    states: dict[str, Any]
    origins: dict[str, Any]

    def plus(self, other: "Sums") -> "Sums":
        """Return the sums of both, about the origins of the first."""
        if not self.states:
            return other
        states = dict(other.states)
        for name in (self.origins.keys() | other.origins.keys()) & states.keys():
            shift = other.origins.get(name, 0) - self.origins.get(name, 0)
            moved = states[name] + states[count_in(states)] * shift
            states[squares_of(name)] = states[squares_of(name)] + (states[name] + moved) * shift
            states[name] = moved
        for name, part in self.states.items():
            states[name] = part + states[name] if name in states else part
        return Sums(states, self.origins)


def squares_of(name: str) -> str:
    """Name the state that sums the squares of what this one sums."""
    return name.replace("sum_", "sum_squared_")


def count_in(states: dict[str, Any]) -> str:
    """Name the state that counts the samples."""
    return "num_obs" if "num_obs" in states else "total"
