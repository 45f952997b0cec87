"""Gives each set of evaluated data its key, and merges the ranks' passes over it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from truetally.launcher.spool import Evaluation, Pass
from truetally.states import Loss, Mean

VALID = "valid"
_MOST_SETS = 32


@dataclass
class Measured:
    """One loss on one set, and each rank's pass."""

    key: str
    passes: dict[int, Pass]

    @property
    def first(self) -> Pass:
        return next(iter(self.passes.values()))

    @property
    def state(self) -> Mean:
        batches = [batch for one in self.passes.values() for batch in one.batches]
        return (Loss if self.first.is_in_nats else Mean).of(batches)

    @property
    def repeats(self) -> int:
        """How many rows a sampler has repeated, to give all ranks equally many."""
        extra = sum(sum(one.rows) for one in self.passes.values()) - (self.first.size or 0)
        is_known = self.first.size and all(one.rows for one in self.passes.values())
        most = len(self.passes) * max(self.first.rows, default=0)
        is_whole = self.first.size and extra % self.first.size == 0  # each rank has all of it
        return extra if is_known and 0 < extra < most and not is_whole else 0


class Sets:
    """The first set that is neither training's nor a test set is `valid`. So is a lone test set."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, str, int | None]] = {}  # split, label and size, by name
        self.is_masked = False  # training masks an unreduced loss, so evaluation may well do too

    def measured(self, evaluations: Sequence[tuple[int, Evaluation]]) -> Iterator[Measured]:
        """Take the ranks' evaluations at one step."""
        sets: dict[tuple[str, str, int], dict[str, dict[int, Pass]]] = {}
        for rank, evaluation in evaluations:
            ordinals: dict[tuple[str, str], list[int]] = {}
            for one in evaluation.passes:
                alike = ordinals.setdefault((one.split, one.label), [])
                alike += [one.ordinal] * (one.ordinal not in alike)
                terms = sets.setdefault((one.split, one.label, alike.index(one.ordinal)), {})
                ranks = terms.setdefault(one.term, {})
                if rank in ranks:
                    one = one._replace(rows=[], batches=ranks[rank].batches + one.batches)
                ranks[rank] = one
        taken: set[str] = set()
        order = VALID, "", "test", "train"
        for _, terms in sorted(sets.items(), key=lambda item: order.index(item[0][0])):
            if name := self._name(_first(terms), taken):
                taken.add(name)
                for term, passes in terms.items():
                    found = Measured("", dict(sorted(passes.items())))
                    term = "loss" if len(terms) == 1 else term
                    term = term if "loss" in term.lower() else f"{term}_loss"
                    is_unmasked = self.is_masked and not found.first.is_reduced
                    found.key = f"{name}/{'unmasked_' * is_unmasked}{term}"
                    yield found

    def _name(self, one: Pass, taken: set[str]) -> str | None:
        for name, (split, label, size) in self._known.items():
            is_alike = (
                split == one.split or {split, one.split} == {VALID, ""}
            ) and label == one.label
            if name not in taken and is_alike and (size == one.size or None in (size, one.size)):
                return name
        stem = "train_estimate" if one.split == "train" else VALID
        stem = "test" if one.split == "test" and VALID in self._known else stem
        numbered = (f"{stem}_{number}" for number in range(2, _MOST_SETS))
        names = stem, *[f"{stem}_{one.label}"] * bool(one.label), *numbered
        if new := next((name for name in names if name not in self._known), None):
            self._known[new] = one.split, one.label, one.size
        return new


def _first(terms: Mapping[str, Mapping[int, Pass]]) -> Pass:
    return next(one for passes in terms.values() for one in passes.values())
