"""Makes states of rows of cells: one for a key, and with `by=`, one for each of its labels too."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from truetally.distributed.wire import Slot
from truetally.reduce import cells
from truetally.reduce.cells import Array, Form
from truetally.states import Invalid, Kind, State, options
from truetally.states.invalid import across_windows, spoiled_by
from truetally.states.plain import snapshot
from truetally.states.reductions import Options

Labels = tuple[str, ...]


class Metric(NamedTuple):
    """What a call records towards, in whichever phase."""

    name: str
    replicas: str
    kind: type[Kind]
    options: Options

    def slot(self, phase: str, label: str | None = None) -> Slot:
        """Return where its state goes."""
        key = f"{phase}/{self.name}" if phase else self.name
        return key if label is None else f"{key}/{label}", self.replicas

    def state(self, phase: str, found: Iterable[Any]) -> State:
        """Build the state from what the reductions of each batch found."""
        state = self.kind.from_cells(*found, **dict(self.options))
        state = state.in_phase(phase) if phase else state
        return state if self.kind.is_built_in else snapshot(state)

    def states(
        self, phase: str, labels: dict[str, int], parts: Iterable[tuple[Form, Array, Array | None]]
    ) -> list[tuple[Slot, State]]:
        """Read each batch's rows and counts. `labels` gives the row of each label to report."""
        slots = [self.slot(phase), *(self.slot(phase, label) for label in labels)]
        try:
            found = [cells.read(*part) for part in parts]
            stray = next((c for c in found if c[1:] and c[-1].count + c[-1].nonfinite), None)
            if not labels:
                if stray:
                    raise cells.outside("a group id", len(stray) - 1)
                return [(slots[0], self.state(phase, (c[:-1] or c[0] for c in found)))]
            groups = [self.state(phase, row) for row in zip(*found, strict=True)]
        except Exception as error:  # misuse that only a device knew of, or a kind's own error
            return list(dict.fromkeys(slots, spoiled_by(error)).items())
        lost = Invalid(str(cells.outside("a group id", len(labels))))
        each = (lost if stray else groups[row] for row in labels.values())
        return list(zip(slots, [reduce(across_windows, groups), *each], strict=True))


def label_names(by: Any, labels: Any) -> Labels:
    """Return a call's labels as text, or say what is wrong with them."""
    if by is None and labels is None:
        return ()
    if by is None or labels is None or isinstance(labels, str) or not len(labels):
        raise TypeError("by= and labels= go together: an id for each element, a label for each id")
    return options.label_names(labels)


@dataclass(frozen=True)
class Groups:
    """The host's sums by label, kept as rows until the flush so that many labels cost little.

    `earlier` are sums with far more labels, which a call with a few new ones should not copy.
    """

    metric: Metric
    phase: str
    labels: Labels
    forms: tuple[Form, ...]
    tables: Sequence[Array]
    earlier: tuple["Groups", ...] = ()

    def merge_key(self) -> Hashable:
        """Return a key that is equal for those that `then` can merge."""
        kinds = (form._replace(groups=0) for form in self.forms)
        return self.metric, *kinds, *(table.dtype for table in self.tables)

    def then(self, later: "Groups") -> "Groups":
        """Merge with later sums, whose labels may be others."""
        if later.labels == self.labels and not later.earlier:
            return self._plus(later)
        parts = self._parts()
        for part in later._parts():
            while parts and len(parts[-1].labels) <= 2 * len(part.labels):
                part = parts.pop()._plus(part)
            parts.append(part)
        return replace(parts[-1], earlier=tuple(parts[:-1]))

    def states(self, _: object) -> list[tuple[Slot, State]]:
        """Return the state of the whole, and of each label."""
        whole = reduce(Groups._plus, self._parts())
        rows = {label: row for row, label in enumerate(whole.labels)}
        parts = [(form, table, None) for form, table in zip(whole.forms, whole.tables, strict=True)]
        return self.metric.states(self.phase, rows, parts)

    def _parts(self) -> list["Groups"]:
        return [*self.earlier, replace(self, earlier=())]

    def _plus(self, later: "Groups") -> "Groups":
        if later.labels != self.labels:
            labels = tuple(dict.fromkeys(self.labels + later.labels))
            return self._over(labels)._plus(later._over(labels))
        return replace(self, tables=list(map(cells.add, self.tables, later.tables)))

    def _over(self, labels: Labels) -> "Groups":
        # On the host, the last row is empty: an id out of range is refused at the call.
        rows = {label: row for row, label in enumerate(self.labels)}
        picks = np.array([*(rows.get(label, -1) for label in labels), -1])
        return replace(self, labels=labels, tables=[table[picks] for table in self.tables])
