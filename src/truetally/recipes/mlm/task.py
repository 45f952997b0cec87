"""The masked-LM task: an encoder that guesses hidden tokens. Its loss is per masked token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetally.recipes.batching import Batches
from truetally.recipes.mlm.recipe import BEST_KEYS, Recipe
from truetally.recipes.options import EncoderOptions
from truetally.recipes.provenance import Provenance, settings_of
from truetally.recipes.ranks import Rank
from truetally.recipes.task import Batch, Loss
from truetally.recipes.transformer import Encoder, to_device
from truetally.recipes.vocabulary import PAD
from truetally.recording.tally import Tally


class MaskedModel(nn.Module):
    """An encoder, and an output layer that sees the chosen positions only."""

    def __init__(self, vocabulary_size: int, options: EncoderOptions) -> None:
        super().__init__()
        self.encoder = Encoder(vocabulary_size + 1, options)  # one more id for a hidden token
        self.output = nn.Linear(options.encoder_embed_dim, vocabulary_size)

    def forward(self, ids: Tensor, chosen: Tensor) -> Tensor:
        """Logits at the `chosen` positions of the flattened `ids`."""
        logits: Tensor = self.output(self.encoder(ids).flatten(0, 1).index_select(0, chosen))
        return logits

    def flops(self, rows: int, length: int, labels: int) -> int:
        """The FLOPs of a forward and a backward pass over a batch of this shape."""
        return self.encoder.flops(rows, length) + 6 * self.output.weight.numel() * labels


class MaskedTask:
    """A `task.Task` on one rank."""

    columns = (
        *("loss", "loss/ppl", "tokens/per_s"),
        *("run/loss", "run/loss/ppl", "run/tokens/per_s"),
        *("valid/loss", "valid/loss/ppl", "valid/accuracy"),
    )

    def __init__(self, recipe: Recipe, rank: Rank) -> None:
        corpus, options = recipe.corpus, recipe.masking
        self._device = rank.device
        torch.manual_seed(recipe.training.seed)
        self.model = MaskedModel(len(corpus.vocabulary), recipe.model).to(rank.device)
        self.train, self.valid = corpus.train, corpus.valid
        self.best_key = BEST_KEYS[recipe.training.best_checkpoint_metric]
        settings = settings_of(recipe.training, recipe.model, options, world_size=rank.world_size)
        self.provenance = Provenance("mlm", settings, corpus.digests, corpus.vocabulary.pieces)
        self.description = (
            f"{options.data or 'The Python language reference'}: {len(self.train.samples):,} "
            f"training and {len(self.valid.samples):,} validation samples, "
            f"{len(corpus.vocabulary):,} subwords"
        )

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        ids, chosen, targets = (to_device(array, self._device) for array in batch)
        logits = model(ids, chosen).float()
        return Loss(
            total=F.cross_entropy(logits, targets, reduction="sum"),
            labels=len(targets),
            mask=batch[0] != PAD,
            flops=self.model.flops(len(ids), ids.size(1), len(targets)),
            other_totals={"accuracy": (logits.argmax(dim=1) == targets).sum()},
        )

    def evaluate(self, tally: Tally, batches: Batches, *, final: bool) -> list[str]:
        return []
