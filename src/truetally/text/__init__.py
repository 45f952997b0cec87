"""Text metrics as states of integers, which merge exactly across ranks and windows.

>>> rank_0 = bleu(["a b c d"], ["a b c d"])
>>> rank_1 = bleu(["e f g x"], ["e f g h"])
>>> round((rank_0 + rank_1).score, 4)
72.3127
"""

from truetally.text.bleu_score import Bleu, bleu
from truetally.text.chrf_score import Chrf, chrf
from truetally.text.counting import by_sentence
from truetally.text.error_rates import Cer, Wer, cer, wer
from truetally.text.metric import TextMetric
from truetally.text.paths import compile_kernels
from truetally.text.significance import Estimate, bootstrap
from truetally.text.ter_score import Ter, ter

__all__ = [
    "Bleu",
    "Cer",
    "Chrf",
    "Estimate",
    "Ter",
    "TextMetric",
    "Wer",
    "bleu",
    "bootstrap",
    "by_sentence",
    "cer",
    "chrf",
    "compile_kernels",
    "ter",
    "wer",
]
