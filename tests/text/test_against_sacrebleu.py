"""Every segment's statistics, every score and every signature, on both paths."""

import functools
import itertools
import logging
import random
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest

from truetally import text

AWKWARD = [
    *"aAbsß19.,.,--'&;<>\"()!/_$€«»…¿½²٣İıΣςǅ中文。，かカ한\U00020000\U0001f600\u0301\u200b\ufeff\0\ud800",
    *"  \n\t\r\x1c\x85\xa0\u2001\u2028\u3000",
    *["&amp;", "&quot;", "&lt;", "&gt;", "amp;", "<skipped>", "-\n", "\n-", "'s", " a ", " ab "],
]
PEERS = {text.bleu: BLEU, text.chrf: CHRF, text.ter: TER}
SETTINGS = [
    *[(text.bleu, {"tokenize": name}) for name in ("13a", "intl", "zh", "char", "none")],
    (text.bleu, {"lowercase": True, "smooth_method": "floor"}),
    (text.bleu, {"trg_lang": "zh", "smooth_method": "add-k", "smooth_value": 0.5}),
    (text.bleu, {"max_ngram_order": 6, "smooth_method": "none", "effective_order": True}),
    (text.bleu, {"max_ngram_order": 2, "smooth_method": "add-k", "effective_order": True}),
    (text.chrf, {}),
    (text.chrf, {"word_order": 2}),
    (text.chrf, {"char_order": 0, "word_order": 3, "beta": 1}),
    (text.chrf, {"char_order": 3, "whitespace": True, "lowercase": True, "beta": 3}),
    (text.chrf, {"word_order": 1, "eps_smoothing": True}),
    (text.ter, {"case_sensitive": True}),
    *[
        (text.ter, dict(zip(("normalized", "no_punct", "asian_support"), flags, strict=True)))
        for flags in itertools.product((False, True), repeat=3)
    ],
]


@pytest.fixture(autouse=True)
def quiet_peer(caplog):
    caplog.set_level(logging.ERROR, "sacrebleu")


def row_of(state):
    if isinstance(state, text.Bleu):
        return [state.sys_len, state.ref_len, *state.counts, *state.totals]
    if isinstance(state, text.Chrf):
        return list(state.statistics)
    return [state.num_edits, state.ref_length]


def assert_same(metric, options, hyps, refs):
    peer, streams = PEERS[metric](**options), list(itertools.zip_longest(*refs))
    rows = peer._extract_corpus_statistics(hyps, streams)
    corpus_like = {"effective_order": False} if metric is text.bleu else {}
    states = text.by_sentence(metric, hyps, refs, force=True, **corpus_like | options)
    for hyp, ref, state, row in zip(hyps, refs, states, rows, strict=True):
        assert row_of(state) == row, (hyp, ref)
        assert state.score == pytest.approx(peer._aggregate_and_compute([row[:]]).score, abs=1e-12)
    whole, theirs = metric(hyps, refs, force=True, **options), peer._aggregate_and_compute(rows)
    assert whole == sum(states)
    assert (whole.name, whole.score) == (theirs.name, pytest.approx(theirs.score, abs=1e-12))
    ours = [part for part in whole.signature.split("|") if not part.startswith("order:")]
    assert ours[:-1] == str(peer.get_signature()).split("|")[:-1]


def garbled(rng, pieces, alphabet):
    """Return a near copy, so that long n-grams match and shifts pay."""
    pieces = list(pieces)
    for _ in range(rng.randrange(5)):
        start = rng.randint(0, len(pieces))
        phrase = pieces[start : start + rng.randrange(13)]
        del pieces[start : start + len(phrase)]
        at = rng.randint(0, len(pieces))
        pieces[at:at] = phrase if rng.random() < 0.7 else rng.choices(alphabet, k=rng.randrange(4))
    return pieces


def corpus(seed, size):
    rng, hyps, refs = random.Random(seed), [], []
    for _ in range(size):
        alphabet = rng.sample(AWKWARD, rng.choice((3, 6, 20))) + list(rng.choice(("", " ", "1.")))
        pieces = rng.choices(alphabet, k=rng.randrange(22))
        hyps.append("".join(pieces))
        group = ["".join(garbled(rng, pieces, alphabet)) for _ in range(rng.randint(1, 3))]
        refs.append([None, *group] if rng.random() < 0.1 else group)
    return hyps, refs


@pytest.mark.parametrize(("metric", "options"), SETTINGS, ids=lambda x: getattr(x, "__name__", x))
def test_awkward_unicode(path, metric, options):
    assert_same(metric, options, *corpus(repr(options), 400))


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.text(max_size=12), min_size=3, max_size=3), st.sampled_from(SETTINGS))
def test_any_text(path, parts, setting):
    a, b, c = parts
    assert_same(*setting, [a + b, c], [[b + a, a + b + c], [c + " " + a]])


@pytest.mark.parametrize("tokenize", ["13a", "intl", "zh"])
def test_every_short_arrangement_of_marks_and_digits(path, tokenize):
    hyps = ["".join(c) for n in range(6) for c in itertools.product("a1.- ", repeat=n)]
    split = BLEU(tokenize=tokenize).tokenizer
    states = text.by_sentence(text.bleu, hyps, hyps, tokenize=tokenize)
    assert [s.sys_len for s in states] == [len(split(hyp.rstrip()).split()) for hyp in hyps]


@pytest.mark.parametrize("tokenize", ["intl", "zh", "none"])
def test_characters_from_all_of_unicode_are_classed_alike(path, tokenize):
    points = [*range(0x3400), *range(0xF900, 0x10000), *range(0x3400, sys.maxunicode, 211)]
    points += [0x4DB5, 0x4DB6, 0x4DFF, 0x4E00, 0x9FBB, 0x9FBC]
    pieces = [f"a{chr(point)}b 1{chr(point)}.1" for point in points]
    hyps = [" ".join(pieces[i : i + 16]) for i in range(0, len(pieces), 16)]
    split = BLEU(tokenize=tokenize).tokenizer
    states = text.by_sentence(text.bleu, hyps, [""] * len(hyps), tokenize=tokenize, force=True)
    assert [s.sys_len for s in states] == [len(split(hyp).split()) for hyp in hyps]


@functools.cache
def hard_for_ter():
    rng, pairs = random.Random(5), []
    for words, length in [(3, 30), (8, 24), (8, 25), (8, 26), (40, 60), (300, 90)]:
        alphabet = [f"w{n}" for n in range(words)]
        ref = rng.choices(alphabet, k=length)
        pairs.append((garbled(rng, garbled(rng, ref, alphabet), alphabet), ref))
    long = [f"w{n}" for n in range(130)]
    pairs += [(long[n:56] + long[:n], long[:56]) for n in (10, 11, 27)]  # phrase size, and the beam
    pairs += [(long[1:n] + long[:1], long[:n]) for n in (51, 52)]  # distance
    pairs += [(long[:2], long), (long[-1:], long), (long, long[60:63]), (long[40:70], long[:70])]
    pairs += [(long[100 : 100 + n] + long[:50], long[:50] + long[60 : 60 + n]) for n in (25, 26)]
    for seeded in map(random.Random, (1, 26)):  # these come close to the limit on candidates
        pairs.append((seeded.choices("ab", k=30), seeded.choices("ab", k=30)))
    hyps, refs = ([" ".join(words) for words in side] for side in zip(*pairs, strict=True))
    return hyps, refs, [edits for edits, _ in TER()._extract_corpus_statistics(hyps, [refs])]


def test_ter_at_the_limits_of_its_search(path):
    hyps, refs, edits = hard_for_ter()
    assert [state.num_edits for state in text.by_sentence(text.ter, hyps, refs)] == edits


@pytest.mark.parametrize("order", [1, 6, 31, 32])
def test_ngrams_at_every_length_where_the_kernels_change_method(fast, order):
    rng, hyps, refs = random.Random(order), [], []
    for length in [*range(55, 66), *range(112, 126), 399, 400, 401]:
        letters = rng.choices("ab\u0261\u0461", [9, 3, 1, 1], k=length)
        hyps.append("".join(letters))
        refs.append(["".join(garbled(rng, letters, "abc")) for _ in range(2)])
    assert_same(text.bleu, {"tokenize": "char", "max_ngram_order": order}, hyps, refs)
    assert_same(text.chrf, {"char_order": order}, hyps, refs)


@pytest.mark.parametrize("metric", [text.bleu, text.chrf])
def test_a_whole_document_as_one_segment(path, metric):
    rng = random.Random(1)
    hyp, ref = (" ".join(f"w{rng.randrange(30)}" for _ in range(4000)) for _ in range(2))
    assert_same(metric, {}, ["a", hyp, ""], [[ref], [ref, "w1"], [""]])


def test_sentence_bleu_has_the_effective_order_on():
    (ours,) = text.by_sentence(text.bleu, ["a b x"], ["a b c"])
    theirs = BLEU(effective_order=True).sentence_score("a b x", ["a b c"])
    assert ours.score == pytest.approx(theirs.score, abs=1e-12)
    assert str(ours) == theirs.format()


@pytest.mark.parametrize("metric", PEERS)
def test_the_paired_bootstrap_draws_the_same_resamples(metric):
    hyps, refs = corpus(3, 81)
    other = [hyp[1:] if n % 9 == 0 else hyp + "a" * (n % 7 == 0) for n, hyp in enumerate(hyps)]
    streams = list(itertools.zip_longest(*refs))
    test = PairedTest([("a", hyps), ("b", other)], {"m": PEERS[metric]()}, streams, "bs", 200)
    _, theirs = test()[1].values()
    ours = text.bootstrap(metric, [hyps, other], refs, resamples=200, force=True)
    for estimate, result in zip(ours, theirs, strict=True):
        # sacreBLEU resamples in float32.
        expected = pytest.approx((result.score, result.mean, result.ci), abs=1e-4)
        assert (estimate.score, estimate.mean, estimate.ci) == expected
    assert ours[1].p_value == theirs[1].p_value


def test_a_sentencepiece_tokeniser_comes_from_sacrebleu(path, tmp_path, monkeypatch):
    import sentencepiece
    from sacrebleu.tokenizers import tokenizer_spm

    lines = ["the cat sat on the mat", "a dog sat on the cat", "cats and dogs sit on mats"]
    (tmp_path / "models").mkdir()
    with open(tmp_path / "models" / "flores200sacrebleuspm", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=model, vocab_size=22, minloglevel=2
        )
    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setattr(tokenizer_spm, "download_file", lambda *_: pytest.fail("a download"))
    try:
        assert_same(text.bleu, {"tokenize": "flores200"}, lines, [lines[1:], lines[:1], lines[:2]])
    finally:
        text.tokenizers.borrow.cache_clear()


def test_mecab_comes_from_sacrebleu(path):
    pytest.importorskip("ipadic", reason="the sacrebleu extra is not installed")
    hyps, refs = ["猫がマットの上に座った。"], [["猫はマットの上に座っていた。"]]
    assert_same(text.bleu, {"trg_lang": "ja"}, hyps, refs)
