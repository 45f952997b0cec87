"""The situations: small inputs of the kinds that go wrong in training, with the right answers."""

from dataclasses import dataclass, field
from math import inf, nan

import torch

from scorecard.inputs import Batch


@dataclass(frozen=True)
class Situation:
    """A library takes part if it has a function named `task`, called as `task(rank, **given)`.

    That returns figures by name. All of `right` must be there, and those of `extras` are judged
    where a library has them. `None` is "no figure". `worlds` holds the number of ranks, and then
    that after each restart. With `refusal`, a `ValueError` with one of those words is right.
    """

    name: str
    story: str
    task: str
    given: dict
    right: dict
    extras: dict = field(default_factory=dict)
    worlds: tuple[int, ...] = (1,)
    refusal: tuple[str, ...] = ()
    tolerance: float = 1e-5  # relative: float32 arithmetic passes


def _mean(name, story, batches, right, loop="training", extras=None):
    """`batches` has a list for each rank. In training they make up one optimizer step."""
    given = {"batches": batches, "loop": loop}
    return Situation(name, story, "mean", given, {"mean": right}, extras or {}, (len(batches),))


def _keys(name, story, windows, right):
    """Each window has a dict for each rank. The last window is judged."""
    return Situation(name, story, "keys", {"windows": windows}, right, worlds=(2,))


def _total(name, story, values, dtype, right):
    return Situation(name, story, "total", {"values": values, "dtype": dtype}, {"total": right})


def _speed(name, story, mask, seconds, right, extras=None, *, ranks=1, **changes):
    """Each micro-batch has the attention mask `mask`, and takes `seconds`."""
    given = {"mask": mask, "seconds": seconds, "labels": 2, "steps": 2, "accumulation": 1}
    given |= {"validation_seconds": 0, **changes}
    return Situation(name, story, "speed", given, right, extras or {}, (ranks,))


def _best(name, story, before, after, right):
    given = {"before": before, "after": after}
    return Situation(name, story, "best", given, {"best": right}, worlds=(1, 1) if after else (1,))


def _bleu(name, story, hypotheses, references, right, **options):
    """Both have a list for each rank."""
    given = {"hypotheses": hypotheses, "references": references}
    return Situation(name, story, "bleu", given, right, worlds=(len(hypotheses),), **options)


# fmt: off
SECTIONS = {
    "Averages": [
        _mean("micro-batches", "One step of two micro-batches: loss 4 on 1 label, 2 on 3",
              [[Batch(4, 1), Batch(2, 3)]], 2.5),
        Situation("batch-size", "Sequences of 1, 3 and 2 labels, evaluated 1, 2 and 3 at a time",
                  "evaluation", {"sequences": [[4], [2, 2, 2], [1, 1]], "sizes": [1, 2, 3]},
                  {"means": [2.0, 2.0, 2.0]}),
        _mean("rank-weights", "Loss 1 on both ranks, over 2 labels and over 1",
              [[Batch(1, 2)], [Batch(1, 1)]], 1.0),
        Situation("after-accumulation", "Evaluating a loss of 2 after a step of 4 micro-batches",
                  "train_then_evaluate", {"training": [Batch(3)] * 4, "evaluation": [Batch(2)]},
                  {"mean": 2.0}),
        Situation("padded-sampler", "5 examples on 2 ranks; only the first is predicted correctly",
                  "accuracy", {"predictions": [1, 0, 0, 0, 0], "targets": [1, 1, 1, 1, 1]},
                  {"accuracy": 0.2}, {"examples": 5}, worlds=(2,)),
        _mean("no-step", "Training stops after a micro-batch of loss 2, before any update",
              [[Batch(2, 3)]], 2.0, loop="interrupted", extras={"updates": 0}),
        _mean("no-batch", "Training finds no data", [[]], None),
    ],
    "Ranks": [
        _mean("dummy-batch", "Rank 0 has loss 2 on 3 labels; rank 1 a dummy batch without any",
              [[Batch(2, 3)], [Batch(0, 0)]], 2.0, extras={"rank 1 alone": None}),
        _mean("uneven-batches", "Rank 0 evaluates losses 1, 2 and 3; rank 1 only a 6",
              [[Batch(1), Batch(2), Batch(3)], [Batch(6)]], 3.0, loop="evaluation"),
        _keys("one-rank-key", "Both ranks record `loss`; only rank 0 records `aux`",
              [[{"loss": 1, "aux": 5}, {"loss": 3}]], {"loss": 2.0, "aux": 5.0}),
        _keys("late-key", "The same, but `aux` first appears in the third window",
              [[{"loss": 1}, {"loss": 3}]] * 2 + [[{"loss": 1, "aux": 5}, {"loss": 3}]],
              {"loss": 2.0, "aux": 5.0}),
        _keys("different-keys", "Rank 0 records only `a`, and rank 1 only `b`",
              [[{"a": 1}, {"b": 9}]], {"a": 1.0, "b": 9.0}),
        _keys("key-order", "Rank 0 records `a` and then `b`; rank 1 the other way round",
              [[{"a": 1, "b": 9}, {"b": 9, "a": 1}]], {"a": 1.0, "b": 9.0}),
        _keys("pipeline", "Of two pipeline stages, only the last sees the loss",
              [[{}, {"loss": 2}]], {"loss": 2.0}),
        Situation("tensor-parallel", "Each of two batches is held by two tensor-parallel ranks",
                  "replicated_mean", {"batches": [Batch(2, 3), Batch(4, 1)], "copies": 2},
                  {"mean": 2.5}, {"labels": 4}, worlds=(4,)),
        Situation("sharded-norm", "The norm of a gradient whose shards are [3] and [4]",
                  "norm", {"shards": [[3.0], [4.0]]}, {"norm": 5.0}, worlds=(2,)),
    ],
    "Non-finite values and precision": [
        _mean("nan-loss", "Losses 2, NaN and 4: the NaN should show",
              [[Batch(2), Batch(nan), Batch(4)]], nan, extras={"non-finite": 1, "finite": 3.0}),
        _mean("no-labels", "A step whose labels are all padding", [[Batch(nan, 0)]], None),
        _mean("weightless-nan", "Rank 0 has no labels, so its mean is NaN; rank 1 has 2 on 3",
              [[Batch(nan, 0)], [Batch(2, 3)]], 2.0),
        Situation("masked-nan", "Token losses 1, NaN and 3, with the NaN masked out",
                  "masked_mean", {"values": [1.0, nan, 3.0], "mask": [1, 0, 1]}, {"mean": 2.0}),
        _mean("fp16-weight", "An fp16 loss of 5 on 40,000 labels",
              [[Batch(5, 40_000, torch.float16)]], 5.0, loop="evaluation"),
        _total("bf16-sum", "A thousand bf16 ones, added one by one",
               [1.0] * 1000, torch.bfloat16, 1000),
        _total("large-count", "Counts of 2²⁴ and 1", [2**24, 1], torch.int64, 2**24 + 1),
        _total("int32-sum", "Two int32 counts of two billion",
               [2 * 10**9] * 2, torch.int32, 4 * 10**9),
        Situation("huge-loss", "The perplexity of a loss of 2,000",
                  "perplexity", {"loss": 2000.0}, {"perplexity": inf}),
        Situation("changed-later", "A tensor holds 2 when it is recorded, and is then zeroed",
                  "changed_later", {"value": 2.0}, {"mean": 2.0}),
        Situation("kept-graph", "A loss is recorded without `detach`: is its graph freed?",
                  "graph", {}, {"freed": True}),
        Situation("negative-zero", "Underflows in e4m3, with ±0 and ±1e-4 among 8 values", "cast",
                  {"values": [0.0, -0.0, 1e-4, -1e-4, 1, -1, 2, 448], "target": "e4m3"},
                  {"underflows": 2, "percent": 100 / 3}),
        Situation("zero-block", "Block scaling of [[0, 0], [1, 2]], where one block is all zero",
                  "cast", {"values": [[0.0, 0.0], [1.0, 2.0]], "target": "mxfp8"},
                  {"underflows": 0, "error": 0.0}),
    ],
    "Speed figures": [
        _speed("padding", "Each second, a batch of 5 tokens padded to 8, with 2 labels",
               [[1, 1, 1, 1], [1, 0, 0, 0]], 1, {"tokens/s": 5.0},
               {"padded/s": 8.0, "labels/s": 2.0}),
        _speed("global-batch", "In 2 s, two ranks each take 4 micro-batches of 2 samples",
               [[1], [1]], 0.5, {"samples/s": 8.0}, ranks=2, steps=1, accumulation=4),
        _speed("validation-time", "1,000 tokens in 10 s and then 30 s of validation, twice",
               [[1] * 1000], 10, {"tokens/s": 100.0}, {"wall tokens/s": 25.0},
               validation_seconds=30),
        _speed("still-clock", "10 tokens pass between two ticks of the clock",
               [[1] * 5], 0, {"tokens/s": None}, {"tokens": 10}),
        Situation("mfu", "494.75 TFLOP/s in bf16, on a device that is named as an H100 SXM", "mfu",
                  {"flops": 494.75e12, "device": "NVIDIA H100 80GB HBM3"}, {"mfu": 0.5},
                  tolerance=1e-3),  # the data sheets' peaks differ in the last digit
    ],
    "Restarts and logs": [
        Situation("resumed-speed", "A million tokens, a restart, then 100 more in 1 s",
                  "resumed_speed", {"before": [10**6], "after": [50, 50], "seconds": 0.5},
                  {"tokens/s": 100.0, "tokens": 1_000_100}, worlds=(1, 1)),
        Situation("resized-world", "Mid-window, 2 ranks with losses 1 and 3 resume as 3 with 6",
                  "resumed_mean", {"before": [Batch(1), Batch(3)], "after": [Batch(6)] * 3},
                  {"mean": 4.4}, worlds=(2, 3)),
        _best("resumed-best", "The lowest of 0.3, 0.5 and, after a restart, 0.4",
              [0.3, 0.5], [0.4], 0.3),
        _best("nan-best", "The lowest of NaN, 0.5, 0.4 and NaN", [nan, 0.5, 0.4, nan], [], 0.4),
        Situation("absent-key", "The key that picks the best checkpoint was never recorded",
                  "absent_key", {"watched": "bleu"}, {"goes on": True}, {"lists keys": True}),
        Situation("rewound-log", "Steps 1–5 log 1 and the last write is torn; from step 3's "
                  "checkpoint, steps 4–6 log 2", "rewound_log",
                  {"before": [1.0] * 5, "saved": 3, "after": [2.0] * 3},
                  {"logged": [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]}, worlds=(1, 1)),
        Situation("non-finite-log", "NaN, ±inf and a missing figure, logged and read back strictly",
                  "logged", {"values": [nan, inf, -inf, None]},
                  {"valid file": True, "read": "[nan, inf, -inf, None]"}),
    ],
    "Text": [
        _bleu("corpus-bleu", "BLEU of a perfect sentence on rank 0 and a flawed one on rank 1",
              [["a b c d"], ["e f g x"]], [[["a b c d"]], [["e f g h"]]], {"bleu": 72.3127},
              extras={"lengths": "(8, 8)"}),
        _bleu("tokenised-bleu", "The hypothesis differs only by a space before its full stop",
              [["The bill came to 42 ."]], [[["The bill came to 42."]]], {"bleu": 100.0}),
        _bleu("transposed", "3 hypotheses with 2 references each, passed as 2 lists of 3",
              [["a b c d", "e f g h", "i j k l"]],
              [[["a b c d", "e f g h", "i j k l"], ["a b c x", "e f g x", "i j k x"]]], {},
              refusal=("transposed", "size")),
        Situation("byte-order-mark", "A perfect hypothesis, in a file that starts with a BOM",
                  "bleu_of_files", {"hypotheses": "\ufeffa b c d\n", "references": "a b c d\n"},
                  {"bleu": 100.0}),
    ],
}
# fmt: on

SITUATIONS = {each.name: each for section in SECTIONS.values() for each in section}
