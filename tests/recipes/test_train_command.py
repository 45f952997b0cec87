import pytest
import sacrebleu

from truetally.cli import main
from truetally.runlog import read


def lines_of(path):
    return path.read_bytes().decode().split("\n")[:-1]


def sacrebleu_of(run_dir, references):
    return sacrebleu.corpus_bleu(lines_of(run_dir / "valid.hyp"), [lines_of(references)]).score


def test_tatoeba_on_three_ranks_logs_sacrebleus_score(shared_data, succeed, run_dir):
    data = shared_data / "tatoeba"
    flags = ["--distributed-world-size=3", "--max-update=60", "--max-tokens=400"]
    flags += ["--warmup-updates=20", "--encoder-embed-dim=64", "--dropout=0"]
    succeed("train", "translation", data, "-s", "de", "-t", "en", "--save-dir", run_dir, *flags)

    report = read(run_dir)[-1]
    assert len(lines_of(run_dir / "valid.hyp")) == report["valid/examples"] == 1009
    assert report["valid/bleu"] == pytest.approx(sacrebleu_of(run_dir, data / "valid.en"))
    assert report["valid/bleu"] > 0


def test_more_ranks_than_sentences_count_each_once(corpus, train_words, succeed, run_dir, tmp_path):
    for language in ("en", "de"):
        path = corpus / f"valid.{language}"
        path.write_text("\n".join(lines_of(path)[:2]), "utf-8")
    # The corpus makes one batch, so two ranks only ever get dummies.
    flags = ["--max-epoch=3", "--max-tokens=9000", "--dropout=0"]
    succeed(*train_words, *flags, "--distributed-world-size=3")
    assert main([*train_words, *flags, f"--save-dir={tmp_path / 'alone'}"]) == 0

    assert [report["examples"] for report in read(run_dir)] == [60, 60, 60]
    assert len(lines_of(run_dir / "valid.hyp")) == read(run_dir)[-1]["valid/examples"] == 2
    for spread, alone in zip(read(run_dir), read(tmp_path / "alone"), strict=True):
        for key in ("loss", "tokens", "valid/loss", "valid/tokens"):
            assert spread[key] == pytest.approx(alone[key], rel=1e-5)


def test_under_torchrun_odd_lines_stay_aligned(corpus, train_words, succeed, torchrun, run_dir):
    sources, targets = lines_of(corpus / "valid.en"), lines_of(corpus / "valid.de")
    sources[1], sources[4], sources[6] = "", "the dog " * 400, "日本\u2028語\x0b cat"
    targets[8] = ""
    (corpus / "valid.en").write_text("\n".join(sources) + "\n", "utf-8")
    (corpus / "valid.de").write_text("\n".join(targets) + "\n", "utf-8")
    flags = ["--max-update=30", "--warmup-updates=5", "--max-tokens=300", "--validate-interval=99"]
    output = succeed(*train_words, *flags, "--max-target-positions=100", launcher=torchrun)

    hypotheses = (run_dir / "valid.hyp").read_text("utf-8").splitlines()
    assert [bool(line) for line in hypotheses] == [bool(line) for line in sources]
    assert read(run_dir)[-1]["valid/bleu"] == pytest.approx(
        sacrebleu_of(run_dir, corpus / "valid.de")
    )
    assert output.count("on 2 ranks") == 1


def test_no_updates_still_validates(train_words, run_dir):
    assert main([*train_words, "--max-update=0"]) == 0
    [report] = read(run_dir)
    assert (report.step, report["valid/examples"]) == (0, 11)
    assert "loss" not in report


@pytest.mark.parametrize(("flags", "scored"), [([], [7]), (["--eval-bleu"], [3, 6, 7])])
def test_logging_and_validation_keep_their_intervals(train_words, run_dir, flags, scored):
    intervals = ["--log-interval=2", "--validate-interval-updates=3"]
    assert main([*train_words, "--max-update=7", "--batch-size=2", *intervals, *flags]) == 0

    run = read(run_dir)
    assert [report.step for report in run] == [2, 3, 4, 6, 7]
    assert [report.step for report in run if "valid/loss" in report] == [3, 6, 7]
    assert [report.step for report in run if "valid/bleu" in report] == scored


def test_a_seed_repeats_a_run_and_each_setting_changes_it(train_words, tmp_path):
    def final_loss(*flags):
        folder = tmp_path / "varied"
        short = ["--max-update=3", "--warmup-updates=2", '--eval-bleu-args={"max_len_a": 0}']
        assert main([*train_words, *short, f"--save-dir={folder}", *flags]) == 0
        return read(folder)[-1]["valid/nll_loss"]

    plain = final_loss()
    assert final_loss() == pytest.approx(plain, rel=1e-6)
    changes = """
        --seed=2 --lr=0.01 --warmup-updates=0 --adam-betas=(0.5,0.6) --adam-eps=0.1
        --weight-decay=1 --max-tokens=200 --dropout=0.5 --label-smoothing=0.5 --vocab-size=100
        --encoder-embed-dim=16 --encoder-ffn-embed-dim=8 --encoder-layers=2 --decoder-layers=2
        --encoder-attention-heads=1 --decoder-attention-heads=1 --share-decoder-input-output-embed
    """
    assert [f for f in changes.split() if final_loss(f) == pytest.approx(plain, rel=1e-6)] == []


@pytest.mark.filterwarnings("default::truetally.TallyWarning")
@pytest.mark.parametrize("limit", ["tokens", "source-positions", "target-positions"])
def test_long_training_pairs_are_left_out_aloud(corpus, train_words, run_dir, capsys, limit):
    for language in ("en", "de"):
        with (corpus / f"train.{language}").open("a") as file:
            file.write("x " * 300 + "\n")
    assert main([*train_words, "--max-epoch=1", f"--max-{limit}=200"]) == 0
    assert "leaving out 1 of 61 training pairs" in capsys.readouterr().err
    assert read(run_dir).total()["examples"] == 60
