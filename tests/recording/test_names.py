"""A name stands for one thing, and a refused call takes none."""

import pytest

from truetally import limits


@pytest.mark.parametrize("label_first", [True, False])
def test_a_label_and_a_key_of_one_name_are_refused(tally, tensor, label_first):
    def label():
        tally.loss("loss", tensor([1.0]), by=tensor([0]), labels=["aux"])

    def key():
        tally.loss("loss/aux", 100.0, weight=1)

    first, second = (label, key) if label_first else (key, label)
    first()
    with pytest.raises(TypeError, match=r"'loss/aux' is already .* a label of 'loss'"):
        second()
    assert tally.flush(1)["loss/aux"] == (1 if label_first else 100)


def test_neither_a_phase_nor_another_keys_label_can_take_a_labels_name(tally):
    tally.sum("a", [1], by=[0], labels=["b/c"])
    with pytest.raises(TypeError, match="a label of 'a'"):
        tally.sum("a/b", [100], by=[0], labels=["c"])
    with tally.phase("a"), pytest.raises(TypeError, match="a label of 'a'"):
        tally.sum("b/c", 100)
    tally.max("a/b", 7)
    assert {key: tally.peek()[key] for key in tally.peek().states} == {"a": 1, "a/b/c": 1, "a/b": 7}


def test_a_call_with_too_many_labels_takes_no_name(tally, tensor):
    labels = range(2 * limits.KEYS)
    with pytest.raises(ValueError, match="100,000 names"):
        tally.mean("x", tensor([1.0]), by=tensor([0]), labels=labels)
    tally.sum("x", 1)
    tally.sum("x/0", 2)
    assert tally.flush(1).to_dict() == {"x": 1, "x/0": 2}
