"""The demo's closing table: the same two figures, arrived at in three ways."""

from dataclasses import dataclass

# The model computes in float32, where a sentence's loss depends a little on its batch's shape.
# That rounding follows the size of the logits, so it does not shrink as the loss nears zero.
LOSS_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Figures:
    loss: float
    bleu: float


@dataclass(frozen=True)
class Audit:
    """What a run logged, beside the direct calculation and the usual shortcut."""

    logged: Figures
    direct: Figures
    batch_means: Figures
    ranks: int
    sentences: int
    batches: int

    @property
    def agrees(self) -> bool:
        same_loss = abs(self.logged.loss - self.direct.loss) <= LOSS_TOLERANCE
        return same_loss and self.logged.bleu == self.direct.bleu

    def table(self) -> str:
        """Each way's figures, with their distance from the direct calculation."""

        def row(way: str, figures: Figures) -> str:
            loss_error = f"{figures.loss / self.direct.loss - 1:+.2%}"
            bleu_error = f"{figures.bleu - self.direct.bleu:+.2f}"
            loss_error, bleu_error = (_unsigned_zero(e) for e in (loss_error, bleu_error))
            return (
                f"{way:<34}{figures.loss:>9.5f}{loss_error:>9}{figures.bleu:>10.2f}{bleu_error:>8}"
            )

        title = f"Validation on {self.sentences} sentences"
        return "\n".join(
            [
                f"{title:<34}{'loss':>9}{'off by':>9}{'BLEU':>10}{'off by':>8}",
                row(f"truetally, on {self.ranks} ranks", self.logged),
                row("direct calculation, one process", self.direct),
                row(f"mean of {self.batches} batch means", self.batch_means),
            ]
        )


def _unsigned_zero(number: str) -> str:
    return number if number.strip("+-0.%") else number[1:]
