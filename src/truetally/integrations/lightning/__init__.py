"""A callback that gives a `LightningModule` a Tally, and hands its figures to Lightning."""

from truetally.errors import missing_extra

try:
    import lightning.pytorch  # noqa: F401
except ImportError as error:
    raise missing_extra("lightning") from error

from truetally.integrations.lightning.callback import TallyCallback

__all__ = ["TallyCallback"]
