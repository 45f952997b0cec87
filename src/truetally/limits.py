"""Sizes far above real use. Reaching one means a mistake, such as a step number in a key."""

KEYS = 100_000
"""Metrics in one Tally."""

KEY_LENGTH = 1024
"""Characters in a metric's name, with its phase and label."""

PAYLOAD_BYTES = 64 << 20
"""One rank's window, packed for the exchange."""

LINE_BYTES = 256 << 20
"""One line of a run log."""
