"""Text metrics as states of integers, which merge exactly across ranks and windows."""

from truetally.text.bleu_score import Bleu, bleu

__all__ = ["Bleu", "bleu"]
