"""What each key of a run means. It is decided once, and everything that judges or shows asks.

>>> roles = Roles(["xent", "val_xent", "lr"])
>>> roles["xent"].name, roles["val_xent"].name, roles["lr"].name
('LOSS', 'VALIDATION_LOSS', 'LEARNING_RATE')
"""

from truetally.keys.names import guess
from truetally.keys.role import Role
from truetally.keys.roles import Roles

__all__ = ["Role", "Roles", "guess"]
