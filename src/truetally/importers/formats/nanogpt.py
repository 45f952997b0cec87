"""nanoGPT and its kin: build-nanogpt's file, llama2.c and llm.c."""

from collections.abc import Iterator

from truetally.importers.records import Format, Records, Sample


def _correct(records: list[Records]) -> Iterator[Records]:
    for rows in records:
        is_early = rows.get("mfu") == -100  # not yet measured
        yield rows.where(is_early).without("mfu")
        yield rows.where(~is_early)


NANOGPT = Format(
    "nanoGPT",
    signs=(
        r"^iter (?P<iter>\d+):(?= loss \S+, time )",
        r"^step (?P<step>\d+):(?= train loss \S+, val loss )",
        r"^(?P<step>\d+) (?:train (?P<loss>\S+)|val (?P<val_loss>\S+))$",
        r"^(?P<iter>\d+) \|(?= loss )",
    ),
    correct=_correct,
    samples=(
        Sample(
            "step 0: train loss 4.25, val loss 4.5\niter 0: loss 4.75, time 9.5ms, mfu -100.00%\n"
            "iter 1: loss 3.5, time 9.5ms, mfu -100.00%",
            {0: {"loss": 4.75, "summary/loss": 4.25, "valid/loss": 4.5}},
        ),
    ),
)
LLM_C = Format(
    "llm.c",
    signs=(r"^s:(?P<step>\d+) (?:trl:(?P<loss>\S+)|tel:(?P<val_loss>\S+))",),
    samples=(
        Sample("s:9 trl:2.5 lr:0.0006\ns:9 tel:2.75", {9: {"loss": 2.5, "valid/loss": 2.75}}),
    ),
)
