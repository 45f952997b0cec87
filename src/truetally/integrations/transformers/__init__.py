"""Hugging Face's `Trainer`, with losses that do not depend on the batch size or the ranks."""

from truetally.errors import missing_extra

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise missing_extra("transformers") from error

from truetally.integrations.transformers.trainer import TallyMixin, TallyTrainer

__all__ = ["TallyMixin", "TallyTrainer"]
