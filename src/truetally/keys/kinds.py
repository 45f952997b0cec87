"""What a state's kind says of its keys, in truetally's own log."""

from typing import NamedTuple

from truetally.keys import names
from truetally.keys.role import Role

VALUE = "value"


class Recorded(NamedTuple):
    """A key is this `reading` of a state of this `kind`."""

    kind: str
    reading: str = VALUE


SPOILED = Recorded("invalid")

_VALUES = {
    "loss": Role.LOSS_PART,  # whether it is the whole depends on the run's other keys
    "classify": Role.ACCURACY,
    **dict.fromkeys(("auroc", "score", "bleu", "chrf"), Role.SCORE),
    **dict.fromkeys(("ter", "wer", "cer"), Role.ERROR),
    **dict.fromkeys(("rate", "flops", "steps"), Role.COUNTER),
    "worst": Role.WORST,
    "timer": Role.TIMER,
    "elapsed": Role.MACHINE,
    SPOILED.kind: Role.OTHER,
}
_READINGS = {
    **dict.fromkeys(("ppl", "bits"), Role.PERPLEXITY),
    "per_s": Role.THROUGHPUT,
    "mfu": Role.RATE,
    "average_precision": Role.SCORE,
    **dict.fromkeys(("weight", "count", "nonfinite", "finite", "stderr", "error"), Role.OTHER),
}


def role_of(key: str, recorded: Recorded) -> Role:
    """Return a key's role. A mean, a sum or a user's kind may be anything, so its name decides."""
    kind, reading = recorded
    guessed = names.guess(key)
    if guessed.is_of_a_part:
        return guessed
    if reading != VALUE:
        if kind in ("timer", "elapsed"):
            return Role.MACHINE
        is_minor = guessed.is_loss and (kind in _VALUES or kind == "distribution")
        return _READINGS.get(reading, Role.OTHER if is_minor else guessed)
    role = _VALUES.get(kind, guessed)
    if role is Role.TIMER and names.waits_for_others(key):
        return Role.WAITING_TIMER
    if role is Role.LOSS_PART and (guessed.is_loss or names.is_free_to_rise(key)):
        return guessed if guessed.is_loss else Role.PENALTY
    # The name tells which score or which count it is.
    is_alike = role.is_score and guessed.is_score
    return guessed if is_alike or (role, guessed) == (Role.COUNTER, Role.SKIPPED) else role
