"""Ordinary scripts' mistakes are found, and their twins and look-alikes raise no alarm.

Each also runs without the guard, and must leave the same weights, random state and output.
"""

import pytest

from scorecard.guard import lookalikes, mistakes

HINTS = {"unaveraged-loss"}
NAMED = {
    "batch-first": "lstm takes time first",
    "broadcast-loss": "(broadcast_loss.py:13) broadcasts predictions of shape (16, 1) to (16, 16)",
    "cleared-gradient": "3 backward passes (cleared_gradient.py:14)",
    "dropout-in-eval": "F.dropout at dropout_in_eval.py:20",
    "nothing-loaded": "embedding.weight, and the file has keys like module.embedding.weight",
    "partial-eval-mode": "bert learns in evaluation mode",
    "same-order": "At step 5",
    "scaled-clipping": "clipped to 0.1",
    "train-mode": "After step 8, the model is evaluated in training mode (train_mode.py:24)",
    "unregistered-layer": "hidden.0.weight",
}


@pytest.mark.parametrize("kind", mistakes.SCRIPTS)
def test_a_mistake_is_found_and_its_twin_is_clean(kind, tmp_path):
    found, wrong = mistakes.complaints(mistakes.script(kind), tmp_path / "mistake", kind)
    assert not wrong
    assert found.is_alarm == (kind not in HINTS) == (f'ignore=["{kind}"]' in found.advice)
    assert NAMED.get(kind, "") in found.evidence
    assert mistakes.run(mistakes.script(kind, "--healthy"), tmp_path / "twin").checked == []


@pytest.mark.parametrize("name", lookalikes.PROGRAMS)
def test_a_look_alike_raises_no_alarm(name, tmp_path):
    assert mistakes.complaints(lookalikes.PROGRAMS[name], tmp_path) == (None, [])


def test_a_miss_a_false_alarm_and_a_trace_are_complained_of(tmp_path):
    def restless(watch, tally):
        mistakes.script("double-softmax")(watch, tally)
        print(len(tally.peek().states))

    _, wrong = mistakes.complaints(restless, tmp_path, "no-step")
    assert [complaint[:12] for complaint in wrong] == [
        "it was misse",
        "there is ano",
        "the guard ha",
    ]
