"""Lets a torchmetrics metric whose states are sums travel in a Tally's one exchange."""

from truetally.errors import missing_extra

try:
    import torchmetrics  # noqa: F401
except ImportError as error:
    raise missing_extra("torchmetrics") from error

from truetally.integrations.torchmetrics.summed import Summed

__all__ = ["Summed"]
