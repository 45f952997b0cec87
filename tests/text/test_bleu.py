import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

import truetally as tt

PIECES = [*"aAbß19.,-'&;<> \n\t\u00a0\u2028İ", "&amp;", "&quot;", "<skipped>", " a ", " b "]
TEXT = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=4), st.booleans())
def test_statistics_and_score_are_sacrebleus(rows, lowercase):
    hyps, *streams = map(list, zip(*rows, strict=True))
    theirs = BLEU(lowercase=lowercase).corpus_score(hyps, streams)
    ours = sum(tt.text.bleu([hyp], [refs], lowercase=lowercase) for hyp, *refs in rows)
    assert (list(ours.counts), list(ours.totals)) == (theirs.counts, theirs.totals)
    assert (ours.sys_len, ours.ref_len) == (theirs.sys_len, theirs.ref_len)
    assert ours.score == pytest.approx(theirs.score, abs=1e-12)


def test_a_final_full_stop_is_its_own_token():
    assert tt.text.bleu(["The bill came to 42 ."], ["The bill came to 42."]).score == 100


def test_no_segments_give_no_score():
    assert isinstance(tt.text.bleu([], []).score, tt.Undefined)


def test_transposed_references_are_refused():
    with pytest.raises(ValueError, match="transposed"):
        tt.text.bleu(["a", "b", "c"], [["a", "b", "c"], ["d", "e", "f"]])
