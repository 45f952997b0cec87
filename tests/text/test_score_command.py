import codecs
import gzip
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from truetally.cli import main
from truetally.text.files import LINE_CHARACTERS, open_text, read_lines

REF = "".join(f"Größe {n}: the cat sat\u2028on mat {n % 3}, 上 didn't it?\n" for n in range(12))
HYP = "".join(f"Größe {n}: The cat\x85sat on mat {n % 2}, 上 didn't it\n" for n in range(12))
ALL = "-m bleu chrf ter wer cer -b -w 10"

pytestmark = pytest.mark.filterwarnings("always::truetally.TallyWarning")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ref", REF)
    write("ref2", REF.replace("cat sat", "cat lay"))
    write("hyp", HYP)
    write("better", HYP.replace("The", "the", 8))


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def score(capsys):
    def run(words, status=0, warning=""):
        assert main(["score", *words.split(" ")]) == status
        out, err = capsys.readouterr()
        assert err.count("\n") == bool(status or warning)
        assert warning in err
        return err if status else out

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "-m ter chrf bleu -w 4 -f text",
        "-m bleu chrf ter -w 3 -f json -lc -tok intl --chrf-word-order 2 --ter-normalized",
        "-b -l en-zh -s floor -sv 0.2 -w 6",
        "-sl -f text",
        "-sl -b -m chrf --chrf-whitespace --chrf-lowercase",
        "-m bleu chrf -f text --confidence",
    ],
)
def test_the_output_is_sacrebleus(score, flags):
    words = f"ref ref2 -i hyp {flags}"
    command = [sys.executable, "-m", "sacrebleu", *words.split(), "--no-color"]
    theirs = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    versions = r"(truetally-)?\d+\.\d+\.\d+"
    ours, theirs = (re.sub(versions, "V", out) for out in (score(words), theirs))
    parse = json.loads if "json" in flags else str
    assert parse(ours) == parse(theirs)


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 from Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_score_as_the_clean_file(score, saved, monkeypatch):
    clean = score(f"ref -i hyp {ALL}")
    write("saved", saved(REF))
    assert score(f"saved -i hyp {ALL}") == clean
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved(HYP))))
    assert score(f"ref {ALL}") == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (REF + "more\n", "hyp has 12 lines but bad has 13 lines: each hypothesis"),
        (REF + "\n \n", "the surplus lines at the end of bad are blank"),
        (REF * 50, "bad has 600 lines: if it holds 50 references for each"),
        ((REF.replace("\n", "\t")[:-1] + "\n") * 2, "bad has 2 lines: .* look transposed"),
        ("", "bad is empty"),
        (b"fine\n" * 30_000 + b"caf\xe9\n\n", "bad, line 30001: not valid utf-8"),
        (REF.encode("utf-16")[:-1], "cannot read bad: 'utf-16"),
        (b"a\0b\0\n\0", "bad holds NUL characters"),
        (gzip.compress(REF.encode(), mtime=0)[:-12], "cannot read bad: Compressed file ended"),
        ("a\n" + "x" * (LINE_CHARACTERS + 1) + "\n", "bad, line 2: longer than .* 1,000,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(score, content, cause):
    write("bad", content)
    assert re.search(cause, score("ref bad -i hyp", status=2))


def test_a_line_may_reach_the_limit():
    write("long", "x" * LINE_CHARACTERS + "\r\ny")
    assert list(map(len, read_lines("long"))) == [LINE_CHARACTERS, 1]


def test_open_text_passes_on_its_options():
    write("log", gzip.compress(b"a\xff\rb\r\n"))
    with open_text("log", errors="replace", newline=None) as file:
        assert list(file) == ["a\ufffd\n", "b\n"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent -i hyp", "cannot read absent: No such file"),
        ("ref -i .", "cannot read ."),
        (f"{os.devnull} -i {os.devnull}", "nothing to score"),
        ("ref -i hyp --paired-bs", "give -i the baseline"),
        ("ref -i hyp better -sl", "takes one system"),
        ("ref -i hyp -w -1", "--width is -1"),
        ("ref -i hyp -l zh", "a pair such as en-de"),
        ("ref -i hyp -m chrf -cw -2", "word_order is -2"),
        ("ref -i hyp -nr 2", "ref, line 1: --num-refs is 2"),
        ("ref -i hyp -ci -cin 0", "resamples is 0"),
    ],
)
def test_bad_arguments_get_one_line(score, words, cause):
    assert cause in score(words, status=2)


@pytest.mark.parametrize(
    ("content", "warning", "remedy"),
    [
        (REF.replace("cat", "c@@ at"), "odd holds BPE marks", "--remove-subwords bpe"),
        (REF.replace(" ", " ▁"), "odd holds SentencePiece", "--remove-subwords sentencepiece"),
        ("今天的天气非常好。\n" * 12, "odd looks Chinese or Japanese", "-l en-zh"),
        (REF.replace("\n", "\tother\n"), "odd has 2 columns", "--num-refs 2"),
    ],
    ids=["bpe", "sentencepiece", "chinese", "columns"],
)
def test_doubtful_text_gets_a_warning_until_it_is_mended(score, content, warning, remedy):
    write("odd", content)
    assert score("odd -i hyp", warning=warning) == score("odd -i hyp --force")
    score(f"odd -i hyp {remedy}")


def test_accents_spelled_in_two_ways_get_a_warning(score):
    write("decomposed", HYP.replace("ö", "o\u0308"))
    score("ref -i decomposed", warning="(Unicode NFD) in decomposed but not in ref")
    score("decomposed -i decomposed")


def test_tokenised_text_gets_a_warning(score):
    write("spaced", "It rained .\n" * 100)
    write("plain", "It rained.\n" * 100)
    score("plain -i spaced", warning="spaced looks tokenised")
    score("plain -i spaced -tok none")


def test_references_may_share_a_file(score):
    pairs = zip(read_lines("ref"), read_lines("ref2"), strict=True)
    write("both", "".join(f"{a}\t{b}\n" for a, b in pairs))
    assert score(f"both -nr 2 -i hyp {ALL}") == score(f"ref ref2 -i hyp {ALL}")


def test_several_systems_give_a_table_of_their_own_scores(score):
    header, _, *rows = score("ref -i hyp better -m bleu wer").split("\n\n")[0].splitlines()
    assert header.split() == ["System", "BLEU", "WER"]
    for name, row in zip(["hyp", "better"], rows, strict=True):
        assert row.split() == [name, *score(f"ref -i {name} -m bleu wer -b").split()]


def test_the_paired_test_marks_a_real_difference(score):
    baseline, better = json.loads(score("ref -i hyp better --paired-bs -f json"))
    assert "p_value" not in baseline
    assert (better["system"], better["bs"]) == ("better", "1000")
    assert f"p = {better['p_value']:.4f}*" in score("ref -i hyp better --paired-bs")


def test_file_names_stay_text(score):
    write("a_b&\x1b[2J", HYP)
    assert "a_b&\\x1b[2J" in score("ref -i hyp a_b&\x1b[2J")
    assert r"a\_b\&\textbackslash{}x1b{[}2J & " in score("ref -i hyp a_b&\x1b[2J -f latex")


def test_an_undefined_score_is_null_in_json(score):
    write("blank", "\n" * 12)
    assert json.loads(score("blank -i hyp -m wer -f json"))["score"] is None


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    import tqdm

    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **given: bar(**given | {"delay": 0, "mininterval": 0}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["score", "ref", "-i", "hyp"]) == 0
    assert "100%" in capsys.readouterr().err
