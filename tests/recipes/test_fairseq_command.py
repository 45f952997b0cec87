"""Text that is tokenised and split with `@@ `, and the command line that fairseq's users know."""

import re
import shlex

import pytest
import sacrebleu
import torch

from truetally.cli import main
from truetally.runlog import read

COMMAND = """
    train translation {data} -s de -t en --arch transformer --share-decoder-input-output-embed
    --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0 --lr 5e-4
    --lr-scheduler inverse_sqrt --warmup-updates 4000 --dropout 0.3 --weight-decay 0.0001
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --distributed-world-size 2
    --num-workers 8 --max-tokens 15000 --eval-bleu
    --eval-bleu-args '{{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}}' --eval-bleu-detok moses
    --eval-bleu-remove-bpe --eval-bleu-print-samples --save-dir {out}
    --best-checkpoint-metric bleu --maximize-best-checkpoint-metric
    --skip-invalid-size-inputs-valid-test --fp16
"""


@pytest.fixture
def references(corpus):
    """Tokenises and splits the corpus in place, and returns the validation text as it was."""
    plain = {}
    for path in corpus.iterdir():
        lines = path.read_text("utf-8").splitlines()
        lines[0] = lines[0].replace(".", " & so on.")
        plain[path.name] = lines
        tokenised = re.sub(r"([.,])", r" \1", "\n".join(lines)).replace("&", "&amp;")
        path.write_text(re.sub(r"(\w{4})(?=\w\w)", r"\1@@ ", tokenised), "utf-8")
    return plain


def test_the_fairseq_command_runs_as_it_stands(corpus, references, succeed, run_dir):
    tiny = "--encoder-embed-dim 16 --encoder-ffn-embed-dim 16 --encoder-layers 1 --decoder-layers 1"
    command = COMMAND.format(data=shlex.quote(str(corpus)), out=shlex.quote(str(run_dir)))
    output = succeed(*shlex.split(f"{command} {tiny} --max-update 3"))

    run = read(run_dir)
    hypotheses = (run_dir / "valid.hyp").read_text("utf-8").splitlines()
    best = torch.load(run_dir / "checkpoint_best.pt", weights_only=True)
    assert [report["lr"] for report in run] == pytest.approx([5e-4 * n / 4000 for n in (1, 2, 3)])
    assert all(report["loss_scale"] and "valid/bleu" in report for report in run)
    assert best["best"]["value"] == max(report["valid/bleu"] for report in run)
    assert best["provenance"]["settings"]["encoder_attention_heads"] == 8
    assert torch.equal(best["model"]["output.weight"], best["model"]["embedding.weight"])
    assert f"line 1 hypothesis: {hypotheses[0]}\n" in output
    assert f"line 1 reference:  {references['valid.en'][0]}\n" in output


def test_bleu_is_that_of_the_restored_text(train_words, references, run_dir):
    flags = ["--max-update=60", "--warmup-updates=5", "--lr=0.01", "--validate-interval=99"]
    assert main([*train_words, *flags, "--eval-bleu-remove-bpe", "--eval-bleu-detok=moses"]) == 0

    text = (run_dir / "valid.hyp").read_text("utf-8")
    direct = sacrebleu.corpus_bleu(text.splitlines(), [references["valid.de"]]).score
    assert read(run_dir)[-1]["valid/bleu"] == pytest.approx(direct)
    assert direct > 0
    assert ".\n" in text
    assert not re.search(r"@@| \.", text)


@pytest.mark.filterwarnings("default::truetally.TallyWarning")
def test_given_pieces_are_the_tokens_and_scoring_them_warns(
    corpus, references, train_words, run_dir, capsys
):
    assert main([*train_words, "--max-epoch=1"]) == 0
    assert "BLEU will count pieces" in capsys.readouterr().err
    pieces = len((corpus / "train.de").read_text("utf-8").split())
    assert read(run_dir).total()["tokens"] == pieces + 60


@pytest.mark.filterwarnings("default::truetally.TallyWarning")
@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--eval-bleu-remove-bpe", "has no '@@ ', so subwords are learnt"),
        ("--eval-bleu --best-checkpoint-metric=bleu", "the one with the lowest bleu"),
    ],
)
def test_a_likely_mistake_warns(train_words, capsys, flags, warning):
    assert main([*train_words, "--max-update=0", *flags.split()]) == 0
    assert warning in capsys.readouterr().err
