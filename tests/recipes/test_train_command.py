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


def test_a_one_batch_corpus_on_three_ranks_counts_once(
    corpus, train_words, spread, run_dir, tmp_path
):
    for language in ("en", "de"):
        path = corpus / f"valid.{language}"
        path.write_text("\n".join(lines_of(path)[:2]), "utf-8")
    # The corpus makes one batch, so two ranks only ever get dummies.
    flags = ["--max-epoch=3", "--max-tokens=9000", "--dropout=0"]
    output = spread(3, *train_words, *flags)[0]
    assert main([*train_words, *flags, f"--save-dir={tmp_path / 'alone'}"]) == 0

    assert [report["examples"] for report in read(run_dir)] == [60, 60, 60]
    assert f"Training:   loss {read(run_dir).total()['loss']:.3f}" in output
    assert len(lines_of(run_dir / "valid.hyp")) == read(run_dir)[-1]["valid/examples"] == 2
    for shared, alone in zip(read(run_dir), read(tmp_path / "alone"), strict=True):
        for key in ("loss", "grad_norm", "tokens", "samples", "flops", "steps", "valid/loss"):
            assert shared[key] == pytest.approx(alone[key], rel=1e-5)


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


def test_no_updates_still_validates_and_summarises(train_words, succeed, run_dir):
    output = succeed(*train_words, "--max-update=0", "--distributed-world-size=2", "--fp16")
    [report] = read(run_dir)
    assert (report.step, report["valid/examples"]) == (0, 11)
    assert "loss" not in report
    assert "Training:   loss n/a | nll_loss/ppl n/a | tokens/per_s n/a" in output
    assert f"Validation: valid/loss {report['valid/loss']:.3f}" in output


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
        short = [
            "--max-update=3",
            "--warmup-updates=2",
            "--max-tokens=150",
            '--eval-bleu-args={"max_len_a": 0}',
        ]
        assert main([*train_words, *short, f"--save-dir={folder}", "--no-save", *flags]) == 0
        return read(folder)[-1]["valid/nll_loss"]

    plain = final_loss()
    assert final_loss() == final_loss("--num-workers=2") == plain
    changes = """
        --seed=2 --lr=0.01 --warmup-updates=0 --adam-betas=(0.5,0.6) --adam-eps=0.1
        --weight-decay=1 --max-tokens=200 --dropout=0.5 --label-smoothing=0.5 --vocab-size=100
        --encoder-embed-dim=16 --encoder-ffn-embed-dim=8 --encoder-layers=2 --decoder-layers=2
        --encoder-attention-heads=1 --decoder-attention-heads=1 --share-decoder-input-output-embed
        --decoder-embed-dim=16 --decoder-ffn-embed-dim=8 --arch=transformer --update-freq=2
        --optimizer=sgd --lr-scheduler=fixed --criterion=cross_entropy --clip-norm=0.01
        --bf16 --fp16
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


@pytest.mark.filterwarnings("default::truetally.TallyWarning")
def test_long_validation_pairs_are_skipped_on_request(corpus, train_words, run_dir, capsys):
    sources, targets = lines_of(corpus / "valid.en"), lines_of(corpus / "valid.de")
    sources[2] = "the dog " * 200
    (corpus / "valid.en").write_text("\n".join(sources), "utf-8")
    flags = ["--max-update=80", "--warmup-updates=5", "--max-tokens=150", "--lr=0.01"]
    assert main([*train_words, *flags, "--skip-invalid-size-inputs-valid-test"]) == 0

    assert "leaving out 1 of 11 validation pairs" in capsys.readouterr().err
    hypotheses, report = lines_of(run_dir / "valid.hyp"), read(run_dir)[-1]
    assert (hypotheses.pop(2), report["valid/examples"]) == ("", 10)
    del targets[2]
    assert report["valid/bleu"] == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [targets]).score)
    assert report["valid/bleu"] > 0
