"""Corpus scores of generated text, from each rank's own batches."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from truetally import text
from truetally.recording.tally import Tally
from truetally.states import State
from truetally.states.elementwise import IGNORED

Scorer = Callable[[list[str], list[str]], State]
TextMetrics = str | Iterable[str] | Mapping[str, Scorer]

_NAMES = ("bleu", "chrf", "ter", "wer", "cer")
# The unknown token is one word of one character, and a hypothesis's never matches a reference's.
_UNKNOWN_WORDS = "\N{REPLACEMENT CHARACTER}", "\N{DOUBLE QUESTION MARK}"


def choose_scorers(metrics: TextMetrics, trainer: Any) -> dict[str, Scorer]:
    """Return the functions that `text_metrics=` asks for, or raise if they cannot work."""
    if isinstance(metrics, Mapping):
        scorers = dict(metrics)
    else:
        names = [metrics] if isinstance(metrics, str) else list(metrics)
        for name in names:
            if name not in _NAMES:
                raise ValueError(f"{name!r} is not a text metric; there are {', '.join(_NAMES)}")
        scorers = {name: getattr(text, name) for name in names}
    if not scorers:
        return scorers
    args = trainer.args
    if not getattr(args, "predict_with_generate", False) or args.prediction_loss_only:
        raise ValueError(
            "text_metrics needs generated text: mix TallyMixin into Seq2SeqTrainer, with "
            "predict_with_generate=True and prediction_loss_only=False"
        )
    if not hasattr(trainer.processing_class, "batch_decode"):
        raise ValueError("text_metrics needs processing_class=, the tokenizer that decodes")
    if not trainer.model.config.is_encoder_decoder:
        raise ValueError(
            "text_metrics needs an encoder-decoder model: a causal one would be shown its answer"
        )
    return scorers


def record_scores(
    tally: Tally, scorers: dict[str, Scorer], tokenizer: Any, generated: Tensor, labels: Tensor
) -> None:
    """Score these rows against their labels."""
    hypotheses, references = (
        [_decoded(tokenizer, row, unknown) for row in ids.tolist()]
        for ids, unknown in zip((generated, labels), _UNKNOWN_WORDS, strict=True)
    )
    for name, scorer in scorers.items():
        tally.add(name, scorer(hypotheses, references))


def _decoded(tokenizer: Any, ids: list[int], word: str) -> str:
    """Leave out the special tokens, but for the unknown one, which stands for text."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown in (getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "eos", "bos")):
        unknown = None  # as in GPT-2's vocabulary, which spells any text
    pieces: list[list[int]] = [[]]
    for token in ids:
        if token == unknown:
            pieces.append([])
        elif token != IGNORED:
            pieces[-1].append(token)
    texts: list[str] = tokenizer.batch_decode(pieces, skip_special_tokens=True)
    return texts[0] if len(texts) == 1 else f" {word} ".join(t.strip() for t in texts).strip()
