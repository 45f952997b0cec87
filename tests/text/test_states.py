import random
import sys

import jiwer
import numpy as np
import pytest
from ranks import on_ranks

import truetally as tt
from truetally import text
from truetally.testing import check_laws

METRICS = [text.bleu, text.chrf, text.ter, text.wer, text.cer]
HYPS = ["the cat sat on the mat", "", "on Monday it rained a lot", "a b c d e"]
REFS = [["a cat sat on the mat", "the cat is here", "x"], "gone", ["it rained on Monday", None], ""]
every_metric = pytest.mark.parametrize("metric", METRICS)


@every_metric
def test_states_obey_the_laws(metric):
    check_laws(text.by_sentence(metric, HYPS, REFS))


def test_ranks_with_unequal_shares_give_the_score_of_the_whole():
    def validate(rank):
        tally, share = tt.Tally(sinks=[]), [slice(0, 3), slice(0, 0), slice(3, 4)][rank]
        for metric in METRICS:
            tally.add(metric.__name__, metric(HYPS[share], REFS[share]))
        return dict(tally.flush(1).states)

    for states in on_ranks(3, validate):
        for metric in METRICS:
            assert states[metric.__name__] == metric(HYPS, REFS)


def test_a_final_full_stop_is_its_own_token():
    assert text.bleu(["The bill came to 42 ."], ["The bill came to 42."]).score == 100


def test_bleus_statistics_are_python_integers(path):
    state = text.bleu(["a b c d", "e f g x"], ["a b c d", "e f g h"])
    numbers = (*state.counts, *state.totals, state.sys_len, state.ref_len)
    assert numbers == (7, 5, 3, 1, 8, 6, 4, 2, 8, 8)
    assert set(map(type, numbers)) == {int}


@every_metric
def test_no_segments_give_no_score(metric):
    assert isinstance(metric([], []).score, tt.Undefined)
    assert "n/a" in str(metric([], []))
    assert isinstance(text.bootstrap(metric, [[]], [])[0].ci, tt.Undefined)


def test_an_error_rate_without_reference_words_is_undefined():
    assert text.wer(["a"], [" "]).score.reason == "the references are empty"
    (estimate,) = text.bootstrap(text.wer, [["a", "b"]], ["a", ""], resamples=50)
    assert estimate.score == 100
    assert isinstance(estimate.ci, tt.Undefined)


@pytest.mark.parametrize(
    ("metric", "peer"), [(text.wer, jiwer.process_words), (text.cer, jiwer.process_characters)]
)
def test_error_rates_are_jiwers(metric, peer):
    rng = random.Random(0)
    words = ["a", "b", "ab", "é", "中", "\U0001f600", ""]
    hyps = [" ".join(rng.choices(words, k=rng.randrange(12))) for _ in range(300)]
    refs = [" ".join(["a", *rng.choices(words, k=rng.randrange(12))]) for _ in range(300)]
    ours, theirs = metric(hyps, refs), peer(refs, hyps)
    for count in ("substitutions", "deletions", "insertions"):
        assert getattr(ours, count) == getattr(theirs, count)
    assert ours.score == pytest.approx(100 * getattr(theirs, metric.__name__), abs=1e-12)


def test_wer_takes_the_nearest_reference_in_any_order():
    refs = ["x y z", "a", "A b c"]
    for order in (refs, refs[::-1]):
        state = text.wer(["a\tB"], [order], lowercase=True)
        assert (state.num_edits, state.ref_len) == (1, 3)


def test_identical_systems_do_not_differ_significantly():
    assert text.bootstrap(text.chrf, [HYPS, HYPS], REFS, resamples=50)[1].p_value == 1


@every_metric
def test_iterators_and_arrays_are_lists(metric):
    expected = metric(HYPS[:2], [["a b", "the cat"], ["c", "d"]])
    assert metric(np.array(HYPS[:2]), np.array([["a b", "the cat"], ["c", "d"]])) == expected
    assert metric(iter(HYPS[:2]), zip(["a b", "c"], ["the cat", "d"], strict=True)) == expected


@pytest.mark.parametrize(
    ("hyps", "refs", "error", "cause"),
    [
        (["a", "b", "c"], [["a", "b", "c"], ["d", "e", "f"]], ValueError, "transposed"),
        (["a"] * 700, [["a"] * 700], ValueError, "700 hypotheses and 1 .* transposed"),
        (["a"] * 700, ["a"] * 699, ValueError, "700 hypotheses and 699 entries of references$"),
        ("a b", "a b", TypeError, "put a single segment in a list"),
        ({"id": "a"}, {"id": "a"}, TypeError, "by position"),
        ([[4, 5]], ["a"], TypeError, "segment 0 is not text"),
        (["a"] * 301, ["a"] * 300 + [b"a"], TypeError, "segment 300 is not text"),
        (["a", "b"], [["a"], []], ValueError, "hypothesis 1 has no reference"),
        (["a"], [None], ValueError, "hypothesis 0 has no reference"),
    ],
)
def test_wrong_shapes_are_refused(hyps, refs, error, cause):
    with pytest.raises(error, match=cause):
        text.bleu(hyps, refs)


@pytest.mark.parametrize(
    ("metric", "options", "cause"),
    [
        (text.bleu, {"tokenize": "moses"}, "choose from 13a"),
        (text.bleu, {"smooth_method": "add-one"}, "choose from exp"),
        (text.bleu, {"smooth_method": "floor", "smooth_value": -1}, "not negative"),
        (text.bleu, {"max_ngram_order": 0}, "max_ngram_order is 0"),
        (text.chrf, {"char_order": 0}, "char_order is 0"),
        (text.chrf, {"beta": float("nan")}, "beta is nan"),
        (text.ter, {"remove_subwords": True}, "choose bpe or sentencepiece"),
    ],
)
def test_wrong_options_are_refused(metric, options, cause):
    with pytest.raises(ValueError, match=cause):
        metric([], [], **options)


def test_different_settings_do_not_merge():
    with pytest.raises(ValueError, match="word_order=0 and word_order=2"):
        text.chrf(["a"], ["a"]) + text.chrf(["a"], ["a"], word_order=2)


def test_a_borrowed_tokeniser_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics.bleu", None)
    with pytest.raises(ImportError, match="'sacrebleu' extra"):
        text.bleu([], [], tokenize="ko-mecab")


@every_metric
@pytest.mark.parametrize(
    ("scheme", "pieces"),
    [("bpe", "it ra@@ in@@ ed a lot@@"), ("sentencepiece", "▁it ▁ra in ed ▁a ▁lot")],
)
def test_subword_marks_are_removed_or_warned_of(metric, scheme, pieces):
    clean = metric(["it rained a lot"], ["it rained a bit"])
    assert metric([pieces], ["it rained a bit"], remove_subwords=scheme) == clean
    with pytest.warns(tt.TallyWarning, match=f"hypotheses hold .* remove_subwords='{scheme}'"):
        marked = metric([pieces], ["it rained a bit"])
    assert metric([pieces], ["it rained a bit"], force=True) == marked != clean


def test_chinese_needs_a_metric_that_splits_it():
    chinese = ["今天的天气非常好，我们去公园散步吧。"]
    for metric in (text.bleu, text.ter, text.wer):
        with pytest.warns(tt.TallyWarning, match="Chinese"):
            metric(chinese, chinese)
    assert text.bleu(chinese, chinese, trg_lang="zh").tokenize == "zh"
    assert text.bleu([], [], trg_lang="zh", tokenize="13a").tokenize == "13a"
    assert text.cer(chinese, chinese).score == 0
