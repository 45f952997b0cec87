"""Sizes far above real use. Reaching one means a mistake, such as a step number in a key."""

KEYS = 100_000
"""Metrics in one Tally."""

KEY_LENGTH = 1024
"""Characters in a metric's name, with its phase and label."""

PAYLOAD_BYTES = 64 << 20
"""One rank's window, packed for the exchange."""

COLLECTED_BYTES = 256 << 20
"""The rows of `collect` in one window, of all keys. Each rank has an equal share."""

COLLECTED_FIGURES = 10_000
"""Numbers in the result of a function that `collect` calls."""

LINE_BYTES = 256 << 20
"""One line of a run log."""

LINE_GROWTH = 64
"""How many times the size of a whole gzipped log one of its lines may be, beyond 8 MiB."""

WINDOW_KEYS = 500_000
"""Metrics in one window of a log that is read, from all ranks together."""
