"""Pairs hypotheses with their references, and refuses shapes that would score wrongly."""

from collections.abc import Iterable, Sequence

References = Iterable[str | Sequence[str | None]]


def pair_up(hypotheses: Iterable[str], references: References) -> list[tuple[str, list[str]]]:
    """Return each hypothesis with its references. `None` is a missing reference."""
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise TypeError("hypotheses and references are lists; put a single segment in a list")
    hyps = list(hypotheses)
    refs = [[r] if r is None or isinstance(r, str) else list(r) for r in references]
    if len(refs) != len(hyps):
        transposed = refs and all(len(r) == len(hyps) for r in refs)
        hint = "; they look transposed: pass list(zip(*references))" if transposed else ""
        raise ValueError(
            f"references[i] belongs to hypotheses[i], but there are {len(hyps)} hypotheses and "
            f"{len(refs)} entries of references{hint}"
        )
    pairs = []
    for index, (hyp, candidates) in enumerate(zip(hyps, refs, strict=True)):
        present = [ref for ref in candidates if ref is not None]
        if not all(isinstance(text, str) for text in (hyp, *present)):
            raise TypeError(f"segment {index} is not text; decode token ids to strings first")
        if not present:
            raise ValueError(f"hypothesis {index} has no reference")
        pairs.append((hyp, present))
    return pairs
