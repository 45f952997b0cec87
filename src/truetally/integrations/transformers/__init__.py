"""Hugging Face's and TRL's trainers, with figures that depend on neither batch size nor ranks."""

from truetally.errors import missing_extra

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise missing_extra("transformers") from error

from truetally.integrations.transformers.trainer import TallyMixin, TallyTrainer, attach

__all__ = ["TallyMixin", "TallyTrainer", "attach"]
