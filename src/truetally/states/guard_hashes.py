"""Hashes that the ranks compare. What all ranks have reported, and found in order, is dropped."""

from dataclasses import field

from typing_extensions import Self

from truetally.states.guard import Evidence

Variants = dict[tuple[int, ...], int]  # the ranks that have each tuple of hashes
Groups = dict[tuple[str, tuple[str, ...]], Variants]  # by the group's name and its tensors' names

_KEPT_AT_EACH_END = 8


class Hashes(Evidence):
    """A *look* is one step's comparison: the ranks that have reported, and what they hold."""

    world_size: int = 0
    looks: dict[int, tuple[int, Groups]] = field(default_factory=dict)

    @staticmethod
    def suspect(variants: Variants) -> Variants:
        """Return what deserves keeping of a group whose ranks have all reported."""
        raise NotImplementedError

    def merge(self, other: Self) -> Self:
        world_size, looks = max(self.world_size, other.world_size), dict(self.looks)
        for step, (ranks, more) in other.looks.items():
            reported, known = looks.get(step, (0, {}))
            groups = dict(known)
            for group, variants in more.items():
                ours = groups.get(group, {})
                groups[group] = ours | {h: ours.get(h, 0) | r for h, r in variants.items()}
            looks[step] = reported | ranks, groups
            if (reported | ranks).bit_count() == world_size:
                kept = {name: rest for name, v in groups.items() if (rest := self.suspect(v))}
                looks[step] = reported | ranks, kept
                if not kept:
                    del looks[step]
        steps = sorted(looks)
        del steps[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
        return type(self)(world_size, {step: looks[step] for step in steps})


class WeightHashes(Hashes, kind="guard.weight_hashes"):
    """A group's ranks hold copies of the same weights, so their hashes should agree."""

    @staticmethod
    def suspect(variants: Variants) -> Variants:
        return variants if len(variants) > 1 else {}


class BatchHashes(Hashes, kind="guard.batch_hashes"):
    """A group's ranks train on different data, so their hashes should differ."""

    @staticmethod
    def suspect(variants: Variants) -> Variants:
        return {hashes: ranks for hashes, ranks in variants.items() if ranks.bit_count() > 1}
