"""`truetally train`: run a recipe. Flags keep fairseq's names."""

import argparse
import ast
import json
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from truetally.errors import TallyWarning, printable
from truetally.recipes.launch import bad_input_reported_once, launch, under_torchrun
from truetally.recipes.options import (
    DEFAULT_UPDATES,
    ModelOptions,
    SearchOptions,
    TrainingOptions,
    TranslationOptions,
)
from truetally.recipes.translation.recipe import Recipe

Options = TypeVar("Options", TrainingOptions, ModelOptions, TranslationOptions)


@dataclass(frozen=True)
class Number:
    """An argparse type for numbers with `low <= number < high`."""

    kind: Callable[[str], float]
    low: float
    high: float
    description: str

    def __call__(self, text: str) -> float:
        try:
            if self.low <= (number := self.kind(text)) < self.high:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {self.description}, not {text!r}")


COUNT = Number(int, 0, 2**31, "a whole number, 0 or more")
SIZE = Number(int, 1, 2**31, "a whole number, 1 or more")
SEED = Number(int, 0, 2**63, "a whole number from 0 to 2**63 - 1")
AMOUNT = Number(float, 0, math.inf, "a number, 0 or more")
POSITIVE = Number(float, math.ulp(0), math.inf, "a number above 0")
FRACTION = Number(float, 0, 1, "a number from 0 to below 1")
EXPONENT = Number(float, -10, 10, "a number from -10 to below 10")

SEARCH_KEYS = {"beam": SIZE, "max_len_a": AMOUNT, "max_len_b": COUNT, "lenpen": EXPONENT}


def _betas(text: str) -> tuple[float, float]:
    try:
        first, second = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        raise argparse.ArgumentTypeError(
            f"expected a pair like '(0.9, 0.98)', not {text!r}"
        ) from None
    return FRACTION(str(first)), FRACTION(str(second))


def _search(text: str) -> SearchOptions:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise argparse.ArgumentTypeError(f"""expected JSON like '{{"beam": 5}}', not {text!r}""")
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key not in SEARCH_KEYS:
            raise argparse.ArgumentTypeError(f"{key!r} is not one of {', '.join(SEARCH_KEYS)}")
        try:
            settings[key] = SEARCH_KEYS[key](str(value))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{key}: {error}") from None
    return SearchOptions(**settings)


# Each row is a field of the options class, its parser (None for a switch) and its help.
Flags = list[tuple[str, Callable[[str], object] | None, str]]

TRAINING_FLAGS: Flags = [
    ("distributed_world_size", SIZE, "ranks to start (one for each GPU, or 1)"),
    ("cpu", None, "use no GPU"),
    ("seed", SEED, "for the weights, the order of the data and dropout"),
    ("max_update", COUNT, f"stop after N updates ({DEFAULT_UPDATES} without --max-epoch)"),
    ("max_epoch", SIZE, "stop after N epochs"),
    ("max_tokens", SIZE, "most tokens in one rank's batch, padding included"),
    ("batch_size", SIZE, "most sentences in one rank's batch"),
    ("batch_size_valid", SIZE, "the same in validation (--batch-size)"),
    ("lr", AMOUNT, "learning rate at the end of the warm-up"),
    ("warmup_updates", COUNT, "updates before the inverse-square-root decay"),
    ("adam_betas", _betas, "Adam's decay rates"),
    ("adam_eps", POSITIVE, "Adam's epsilon"),
    ("weight_decay", AMOUNT, "decoupled weight decay"),
    ("log_interval", SIZE, "log every N updates"),
    ("validate_interval", SIZE, "validate every N epochs"),
    ("validate_interval_updates", COUNT, "also validate every N updates"),
]
MODEL_FLAGS: Flags = [
    ("encoder_embed_dim", SIZE, "width of the encoder and the decoder"),
    ("encoder_ffn_embed_dim", SIZE, "width of their feed-forward blocks"),
    ("encoder_layers", SIZE, "depth of the encoder"),
    ("decoder_layers", SIZE, "depth of the decoder"),
    ("encoder_attention_heads", SIZE, "heads in the encoder"),
    ("decoder_attention_heads", SIZE, "heads in the decoder"),
    ("share_decoder_input_output_embed", None, "tie the output layer to the decoder's embedding"),
    ("dropout", FRACTION, "on embeddings and on each block's output"),
]
TRANSLATION_FLAGS: Flags = [
    ("vocab_size", SIZE, "most subwords, for both languages together"),
    ("max_source_positions", SIZE, "longest source to train on, in subwords"),
    ("max_target_positions", SIZE, "longest target to train on or to generate"),
    ("label_smoothing", FRACTION, "probability spread evenly over the vocabulary"),
    ("eval_bleu", None, "compute BLEU at every validation, not only the last"),
    ("eval_bleu_args", _search, f"beam search settings ({json.dumps(vars(SearchOptions()))})"),
]


def configure(parser: argparse.ArgumentParser) -> None:
    recipes = parser.add_subparsers(title="recipes", metavar="RECIPE", required=True)
    summary = "train a transformer on parallel text, and score it with BLEU"
    # Abbreviations would break whenever a flag is added.
    recipe = recipes.add_parser(
        "translation", help=summary, description=summary, allow_abbrev=False
    )
    add = recipe.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA_DIR",
        help="holds train.SRC, train.TGT, valid.SRC, valid.TGT",
    )
    add("-s", "--source-lang", required=True, metavar="SRC", help="suffix of the source files")
    add("-t", "--target-lang", required=True, metavar="TGT", help="suffix of the target files")
    add(
        "--save-dir",
        type=Path,
        default="runs/translation",
        metavar="DIR",
        help="run folder (%(default)s)",
    )
    _add_flags(recipe, "training", TrainingOptions, TRAINING_FLAGS)
    _add_flags(recipe, "model", ModelOptions, MODEL_FLAGS)
    _add_flags(recipe, "translation", TranslationOptions, TRANSLATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    is_first = not under_torchrun() or os.environ["RANK"] == "0"
    training = _options(TrainingOptions, args)
    with bad_input_reported_once():
        with warnings.catch_warnings():
            if not is_first:
                warnings.simplefilter("ignore", TallyWarning)  # it would repeat the first rank's
            recipe = Recipe.prepare(
                training, _options(ModelOptions, args), _options(TranslationOptions, args)
            )
        launch(recipe.train, training.distributed_world_size, cpu=training.cpu)
    if is_first:
        print(f"The log and the translations are in {printable(str(training.save_dir))}")
    return 0


def _add_flags(parser: argparse.ArgumentParser, title: str, options: type, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, parse, summary in flags:
        flag = f"--{name.replace('_', '-')}"
        if parse is None:
            group.add_argument(flag, action="store_true", help=summary)
            continue
        default = getattr(options, name, None)
        group.add_argument(
            flag,
            type=parse,
            metavar="N" if parse in (COUNT, SIZE, SEED) else "X",
            help=summary if default is None else f"{summary} ({default})",
        )


def _options(kind: type[Options], args: argparse.Namespace) -> Options:
    """The options that were given, and the class's own defaults for the rest."""
    given = {field.name: getattr(args, field.name) for field in fields(kind)}
    return kind(**{name: value for name, value in given.items() if value is not None})
