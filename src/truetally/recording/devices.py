"""Keeps each metric's place in a device's slab, and reads the slab back as states."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from truetally.distributed.wire import Slot
from truetally.recording.atomic import Changes, atomic
from truetally.recording.context import unprepared
from truetally.recording.deferred import unreadable
from truetally.recording.groups import Labels, Metric
from truetally.recording.steps import leftovers
from truetally.recording.transfers import Reading
from truetally.reduce import bodies
from truetally.reduce.cells import SEEN
from truetally.reduce.operands import form_of
from truetally.reduce.slab import Slab, Span
from truetally.reduce.transfer import upload
from truetally.states import State
from truetally.states.reductions import Batch


@dataclass
class _Place:
    """The cells of one metric's calls of one form."""

    metric: Metric
    spans: list[Span]
    capacity: int
    direct: Labels  # the labels, if any, whose ids are their rows
    rows: dict[str, int]  # each label's row, for good
    named: dict[str, int] = field(default_factory=dict)  # those that this window has named
    replayed: bool = False
    triton: bool = False


class Device:
    """One Tally's observations on one device."""

    def __init__(self, like: Tensor) -> None:
        self.slab = Slab(like)
        self._places: list[_Place] = []
        self._current: dict[Hashable, _Place] = {}

    def record(
        self, metric: Metric, batches: Sequence[Batch], labels: Labels, capturing: bool
    ) -> None:
        """Add checked batches to the metric's cells."""
        forms = [form_of(self.slab.receive(batch)) for batch in batches]
        key: Any = metric, *(form._replace(groups=-1) if labels else form for form in forms)
        place = self._current.get(key)
        if place is None or labels != place.direct:
            if capturing:
                raise unprepared(metric.name)
            known = {} if place is None else place.rows
            new = [label for label in labels if label not in known]
            if place is None or len(known) + len(new) > place.capacity:
                # Labels that keep coming get twice the room each time, so all of it stays bounded.
                capacity = (len(known) + len(new)) * (1 if place is None else 2)
                sized = (form._replace(groups=capacity or form.groups) for form in forms)
                spans = [self.slab.reserve(form, metric.kind.discardable) for form in sized]
                place = _Place(metric, spans, capacity, () if place else labels, dict(known))
                self._places.append(place)
                self._current[key] = place
            place.rows |= {label: row for row, label in enumerate(new, len(known))}
        if labels == place.direct:
            if len(place.named) < len(labels):
                place.named = dict(place.rows)
        else:
            place.named.update({label: place.rows[label] for label in labels})
            rows = upload([*map(place.rows.__getitem__, labels), -1], self.slab.device)
            for batch in batches:
                batch.by = rows[upload(batch.by, self.slab.device).long().clamp(-1, len(labels))]
        # A capture keeps to the body that has run, because loading a kernel cannot be captured.
        place.triton = place.triton if capturing else bodies.takes_triton(self.slab.device)
        place.replayed |= capturing
        for span, batch in zip(place.spans, batches, strict=True):
            self.slab.reduce(span, batch, place.triton, capturing)

    @atomic
    def hand_over(self, readings: list[Reading]) -> Changes:
        """Move the swept cells to `readings`."""
        slab, held = self.slab, self.slab.held
        places = [(place, dict(place.named)) for place in self._places]
        yield readings.append, Reading(list(held.values()), partial(_states, places, list(held)))
        yield setattr, slab, "held", {}
        if slab.probe:
            yield readings.append, Reading(slab.probe, self._judge)
            yield setattr, slab, "probe", []
        for place in self._places:
            if place.named and not (place.replayed or slab.holds_a_step):
                yield setattr, place, "named", {}

    def _judge(self, arrays: list[Any]) -> list[tuple[Slot, State]]:
        if not unreadable(arrays):
            bodies.judge(self.slab.device, arrays)
        return []


def _states(
    places: list[tuple[_Place, dict[str, int]]], swept: list[tuple[Any, str]], arrays: list[Any]
) -> Iterator[tuple[Slot, State]]:
    copies, failure = dict(zip(swept, arrays, strict=True)), unreadable(arrays)
    for phase in dict.fromkeys(phase for _, phase in swept):
        for place, named in places:
            if any((span.block, phase) not in copies for span in place.spans):
                continue
            if failure:
                yield place.metric.slot(phase), failure
                continue
            for side in (0, 1):
                parts = [
                    (
                        span.form,
                        copies[span.block, phase][side, span.start : span.start + len(span.rows)],
                        None if side else copies.get((span.counts, phase)),
                    )
                    for span in place.spans
                ]
                if parts[0][1][:, SEEN].any():
                    states = place.metric.states(phase, named, parts)
                    yield from leftovers(states) if side else states
