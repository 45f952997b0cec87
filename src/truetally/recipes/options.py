"""The recipes' settings and their defaults. Each field is the command-line flag of that name."""

from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_UPDATES = 1000


@dataclass(frozen=True)
class TrainingOptions:
    """What the training loop needs, whatever the task."""

    save_dir: Path
    distributed_world_size: int | None = None
    cpu: bool = False
    seed: int = 1
    max_update: int | None = None
    max_epoch: int | None = None
    max_tokens: int = 1024
    batch_size: int | None = None
    batch_size_valid: int | None = None
    lr: float = 4e-3
    warmup_updates: int = 100
    adam_betas: tuple[float, float] = (0.9, 0.98)
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    log_interval: int = 50
    validate_interval: int = 1
    validate_interval_updates: int = 0

    def last_update(self, updates_per_epoch: int) -> int:
        """The update after which training stops: the earlier of the limits that were given."""
        if self.max_epoch is None:
            return DEFAULT_UPDATES if self.max_update is None else self.max_update
        by_epochs = self.max_epoch * updates_per_epoch
        return by_epochs if self.max_update is None else min(self.max_update, by_epochs)


@dataclass(frozen=True)
class ModelOptions:
    """The transformer's shape. The decoder is as wide as the encoder."""

    encoder_embed_dim: int = 128
    encoder_ffn_embed_dim: int = 256
    encoder_layers: int = 2
    decoder_layers: int = 2
    encoder_attention_heads: int = 4
    decoder_attention_heads: int = 4
    share_decoder_input_output_embed: bool = False
    dropout: float = 0.1


@dataclass(frozen=True)
class SearchOptions:
    """Beam search. An output has at most `max_len_a * source length + max_len_b` subwords."""

    beam: int = 5
    max_len_a: float = 1.5
    max_len_b: int = 10
    lenpen: float = 1.0


@dataclass(frozen=True)
class TranslationOptions:
    """Where the parallel text is, and how it is cut, scored and translated."""

    data: Path
    source_lang: str
    target_lang: str
    vocab_size: int = 2000
    max_source_positions: int = 1024
    max_target_positions: int = 1024
    label_smoothing: float = 0.1
    eval_bleu: bool = False
    eval_bleu_args: SearchOptions = field(default_factory=SearchOptions)
