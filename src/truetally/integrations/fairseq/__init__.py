"""fairseq's logging API, with exact sums. fairseq itself is not needed.

`from truetally.integrations.fairseq import meters, metrics` takes the place of
`from fairseq.logging import meters, metrics`.
"""

from truetally.integrations.fairseq import meters, metrics

__all__ = ["meters", "metrics"]
