"""Text metrics as states of integers, which merge exactly across ranks and windows."""

from truetally.text.bleu_score import Bleu, bleu
from truetally.text.chrf_score import Chrf, chrf

__all__ = ["Bleu", "Chrf", "bleu", "chrf"]
