"""The console shows a perplexity where there is one."""

import io

import pytest
import torch
from torch.nn import functional

import truetally as tt

TARGETS = torch.tensor([0, 2])
LOSSES = {
    "mse_loss": (lambda y: functional.mse_loss(y, torch.ones(2, 3)), False),
    "scaled": (lambda y: functional.mse_loss(y, torch.ones(2, 3)).double() / 4, False),
    "by hand": (lambda y: ((y - 1) ** 2).mean(), False),
    "each element": (lambda y: functional.l1_loss(y, torch.ones(2, 3), reduction="none"), False),
    "huber": (lambda y: functional.huber_loss(y, torch.ones(2, 3)), False),
    "cross-entropy": (lambda y: functional.cross_entropy(y, TARGETS), True),
    "z-loss": (lambda y: functional.cross_entropy(y, TARGETS) + y.logsumexp(1).pow(2).mean(), True),
    "gathered": (lambda y: -y.log_softmax(1).gather(1, TARGETS[:, None]), True),
}


def shown(record, **options):
    stream = io.StringIO()
    with tt.Tally(sinks=[tt.sinks.Console(stream=stream, **options)]) as tally:
        record(tally)
    return [cell.split()[0] for cell in stream.getvalue().split("|") if "ppl" in cell]


@pytest.mark.parametrize("name", LOSSES)
def test_a_losss_graph_decides_for_its_every_phase(name):
    loss, has_perplexity = LOSSES[name]

    def record(tally):
        outputs = torch.zeros(2, 3, requires_grad=True)
        with tally.phase("valid"), torch.no_grad():
            tally.loss("loss", loss(outputs), weight=2)
        tally.loss("loss", loss(outputs), weight=2)
        tally.loss("text/loss", functional.cross_entropy(outputs, TARGETS), weight=2)

    assert shown(record) == ["valid/loss/ppl", "loss/ppl"] * has_perplexity + ["text/loss/ppl"]


@pytest.mark.parametrize(
    ("name", "value", "tokens", "has_perplexity"),
    [
        ("loss", 1234.5, False, False),
        ("loss", 40.0, False, False),
        ("loss", -0.3, False, False),
        ("val_mse", 0.3, False, False),
        ("loss", 0.3, False, True),
        ("loss", 12.9, False, True),  # an untrained model of 262,144 words
        ("loss", 40.0, True, True),  # a language model that has diverged
        ("html2text", 2.0, False, True),
    ],
)
def test_a_plain_number_is_judged_by_its_name_and_size(name, value, tokens, has_perplexity):
    def record(tally):
        tally.loss(name, value, weight=2)
        if tokens:
            tally.rate("tokens", 2)

    assert shown(record) == [f"{name}/ppl"] * has_perplexity
    assert shown(record, keys=[f"{name}/ppl"]) == [f"{name}/ppl"]
