import os
import random
import resource
import signal

import pytest
import torch

from truetally.cli import main
from truetally.errors import InputError
from truetally.recipes.checkpoint import Checkpoint
from truetally.recipes.provenance import Provenance
from truetally.runlog import read

LAST, BEST = "checkpoint_last.pt", "checkpoint_best.pt"
TIMED = ("per_s", "per_wall_s", "mfu", "wall_share", "forward", "memory")


def figures(report):
    """All that does not depend on a clock."""
    untimed = {k: v for k, v in report.to_dict().items() if not set(k.split("/")) & set(TIMED)}
    return report.step, untimed


def saved(folder, name=LAST):
    return torch.load(folder / name, weights_only=True)


def assert_same_run(resumed, unbroken):
    assert list(map(figures, read(resumed))) == list(map(figures, read(unbroken)))
    assert figures(read(resumed).total()) == figures(read(unbroken).total())
    for name in (LAST, BEST):
        one, other = saved(resumed, name), saved(unbroken, name)
        torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)
        assert one["best"] == other["best"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, "--update-freq=2 --clip-norm=1"),
        (2, "--use-bmuf --global-sync-iter=4 --warmup-iterations=2 --use-nbm --fp16"),
    ],
    ids=["ddp", "bmuf"],
)
def test_a_killed_run_resumes_as_if_it_never_stopped(
    train_words, start, spread, run_dir, tmp_path, ranks, flags
):
    # The checkpoint falls inside a window, an epoch and a block, and the log runs on past it.
    words = [*train_words, *flags.split(), "--batch-size=2", "--log-interval=4", "--cpu"]
    words += ["--max-update=53", "--save-interval-updates=27", "--save-interval=99"]
    words += ["--validate-interval=99", "--validate-interval-updates=20", "--warmup-updates=5"]
    words += ["--fp16-scale-window=5"] * ("--fp16" in flags)
    process = start(*words, f"--distributed-world-size={ranks}")
    assert any(line.startswith("step 32 ") and "alone" not in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert 27 <= saved(run_dir)["place"]["update"] < 53

    resumed = spread(ranks, *words)[0]
    unbroken = spread(ranks, *words, f"--save-dir={tmp_path / 'unbroken'}")[0]
    assert "Resuming from" in resumed
    assert_same_run(run_dir, tmp_path / "unbroken")
    # The summary comes from the totals in the checkpoint, and not from the log.
    [line] = [line for line in unbroken.splitlines() if line.startswith("Training:")]
    assert line.partition("tokens/per_s")[0] in resumed


def interrupt(words, at_update, monkeypatch):
    def advance(_, update):
        if update == at_update:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("truetally.recipes.display.Display.advance", advance)
        assert main(words) == 130


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu",
        "--cpu --use-bmuf --warmup-iterations=5 --global-sync-iter=3",
        pytest.param(
            "--fp16 --fp16-scale-window=2",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
            ],
        ),
    ],
)
def test_a_run_interrupted_again_and_again_loses_nothing(
    mlm_words, run_dir, tmp_path, monkeypatch, flags
):
    words = [*mlm_words, *flags.split(), "--max-update=20", "--batch-size=8", "--log-interval=5"]
    words += ["--save-interval-updates=2"]
    for update in (3, 6, 7, 13):  # the first before anything has been logged
        interrupt(words, update, monkeypatch)
    assert main(words) == main([*words, f"--save-dir={tmp_path / 'unbroken'}"]) == 0
    if "--cpu" in flags:
        assert_same_run(run_dir, tmp_path / "unbroken")
    else:  # a GPU's kernels do not all sum in a fixed order
        resumed, unbroken = read(run_dir).total(), read(tmp_path / "unbroken").total()
        for key in ("tokens", "steps", "loss", "valid/loss"):
            assert resumed[key] == pytest.approx(unbroken[key], rel=1e-3)
        assert resumed["memory/allocated"] > 0


def test_other_ranks_take_up_the_epoch_where_it_stood(train_words, spread, run_dir):
    assert main([*train_words, "--batch-size=6", "--max-update=3"]) == 0
    output = spread(2, *train_words, "--batch-size=6", "--max-epoch=1", "--update-freq=2")[0]
    assert "--distributed-world-size 2 (was 1), --update-freq 2 (was 1)" in output
    assert (read(run_dir).total()["examples"], read(run_dir)[-1].step) == (60, 5)


def test_changed_flags_take_effect_and_are_announced(mlm_words, run_dir, capsys):
    assert main([*mlm_words, "--batch-size=4", "--max-update=2", "--fp16"]) == 0
    changed = ["--batch-size=5", "--lr=0.5", "--max-epoch=1"]
    assert main([*mlm_words, *changed]) == 0

    output, run = capsys.readouterr().out, read(run_dir)
    assert "--lr 0.5 (was 0.004), --fp16 off (was on)" in output
    assert "epoch 1 starts again" in output
    assert run[-1]["lr"] == pytest.approx(0.5 * run[-1].step / 100)
    assert f"{run[-1]['examples']} training and" in output


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_a_finished_run_repeats_its_summary_and_writes_nothing(mlm_words, run_dir, capsys):
    assert main([*mlm_words, "--max-update=3"]) == 0
    first, before = capsys.readouterr().out, snapshot(run_dir)
    assert main([*mlm_words, "--max-update=3"]) == 0
    second = capsys.readouterr().out
    assert "is at update 3 already" in second
    assert second.splitlines()[-5:] == first.splitlines()[-5:]
    assert snapshot(run_dir) == before


def test_no_resume_starts_afresh_and_no_save_leaves_checkpoints_alone(mlm_words, run_dir):
    assert main([*mlm_words, "--max-update=3"]) == 0
    before = snapshot(run_dir)
    assert main([*mlm_words, "--max-update=3", "--no-resume", "--no-save"]) == 0
    assert list(map(figures, read(run_dir))) == list(map(figures, read(run_dir, run=0)))
    assert {k for k, v in snapshot(run_dir).items() if v != before.get(k)} == {"tally.jsonl"}


@pytest.mark.parametrize(
    ("flags", "key", "pick"),
    [
        ("", "valid/loss", min),
        (
            "--best-checkpoint-metric=accuracy --maximize-best-checkpoint-metric",
            "valid/accuracy",
            max,
        ),
    ],
)
def test_the_best_checkpoint_survives_a_restart(mlm_words, run_dir, flags, key, pick):
    words = [*mlm_words, *flags.split(), "--validate-interval-updates=1", "--warmup-updates=0"]
    assert main([*words, "--max-update=8", "--lr=0.02"]) == 0
    assert main([*words, "--max-update=11", "--lr=5"]) == 0  # which ruins the model

    best = pick(read(run_dir), key=lambda report: report[key])
    assert saved(run_dir, BEST)["place"]["update"] == best.step <= 8
    assert saved(run_dir)["best"]["value"] == best[key]
    assert saved(run_dir)["place"]["update"] == 11


@pytest.fixture
def refusal(train_words, run_dir, capsys):
    """After a short run: runs a command, checks that it touched nothing, and returns its line."""
    assert main([*train_words, "--max-update=1", '--eval-bleu-args={"max_len_a": 0}']) == 0

    def refusal(*words):
        before = snapshot(run_dir)
        capsys.readouterr()
        assert main([*words, "--max-update=2"]) == 2
        output, errors = capsys.readouterr()
        assert (output, snapshot(run_dir)) == ("", before)
        [line] = errors.splitlines()
        assert f"cannot resume from {run_dir / LAST}" in line
        return line

    return refusal


def test_a_damaged_or_newer_checkpoint_is_refused(refusal, train_words, run_dir):
    path, content = run_dir / LAST, saved(run_dir)
    data = path.read_bytes()
    weight = data.index(content["model"]["output.weight"].numpy().tobytes())
    flipped = data[:weight] + bytes([data[weight] ^ 1]) + data[weight + 1 :]
    (run_dir / "tally.jsonl").unlink()
    for damaged in (b"", data[: len(data) // 2], flipped):
        path.write_bytes(damaged)
        assert "damaged" in refusal(*train_words)
    for other, cause in [
        (content | {"format": 2}, "format 2 and this truetally reads up to 1"),
        ({"format": 7}, "format 7"),
        (content | {"tally": content["tally"] | {"payload": "{}"}}, "damaged"),
        ({"format": 1}, "damaged"),
        (content | {"model": {}}, "damaged"),
        (content["model"], "not a checkpoint of"),
        (torch.nn.Linear(1, 1), "not a checkpoint of"),
    ]:
        torch.save(other, path)
        assert cause in refusal(*train_words)


def test_no_flipped_bit_loads_as_another_checkpoint(mlm_words, run_dir):
    assert main([*mlm_words, "--max-update=1", "--optimizer=sgd"]) == 0
    path, content = run_dir / LAST, saved(run_dir)
    data, provenance = path.read_bytes(), Provenance(**content["provenance"])
    # No checksum covers the archive's directory, so every byte of one weight's entry is tried.
    entry = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/1P"))
    flips = [(at, bit) for at in range(entry, entry + 46) for bit in range(8)]
    rng = random.Random(0)
    flips += [(rng.randrange(len(data)), rng.randrange(8)) for _ in range(100)]
    for at, bit in flips:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        try:
            [replica] = Checkpoint.read(path, provenance).replicas
        except InputError:
            continue
        # This bit marks a folder. Its weights would be stale memory, which may well match.
        assert (at, bit) != (entry + 38, 4)
        assert all(torch.equal(replica["model"][k], v) for k, v in content["model"].items())


def test_a_checkpoint_of_other_flags_or_data_is_refused(refusal, train_words, mlm_words, corpus):
    for flag, cause in {
        "--encoder-layers=2": "--encoder-layers 2 (was 1)",
        "--encoder-attention-heads=2": "--encoder-attention-heads 2 (was 4)",
        "--vocab-size=100": "--vocab-size 100 (was 200)",
        "--seed=2": "--seed 2 (was 1)",
        "--use-bmuf": "--use-bmuf on (was off)",
    }.items():
        assert cause in refusal(*train_words, flag)
    assert "from `truetally train translation`" in refusal(*mlm_words)
    for name, cause in {"valid.de": "validation text", "train.en": "training text"}.items():
        (corpus / name).write_text("So " + (corpus / name).read_text("utf-8"), "utf-8")
        assert f"the {cause} has changed" in refusal(*train_words)


def test_bmuf_replicas_need_as_many_ranks_as_saved_them(mlm_words, start, run_dir):
    assert main([*mlm_words, "--use-bmuf", "--max-update=1"]) == 0
    before = snapshot(run_dir)
    process = start(*mlm_words, "--use-bmuf", "--distributed-world-size=2")
    [line] = process.communicate()[1].splitlines()
    assert (process.returncode, snapshot(run_dir)) == (2, before)
    assert "--distributed-world-size 2 (was 1)" in line


def test_a_write_that_fails_halfway_leaves_the_old_checkpoint(mlm_words, run_dir, capsys):
    assert main([*mlm_words, "--max-update=1"]) == 0
    before = snapshot(run_dir)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run_dir / LAST).stat().st_size // 2, limits[1]))
    try:
        status = main([*mlm_words, "--max-update=2"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert status == 2
    assert "cannot write to" in capsys.readouterr().err
    assert {k for k, v in snapshot(run_dir).items() if v != before.get(k)} == {"tally.jsonl"}
    assert main([*mlm_words, "--max-update=2"]) == 0
    assert read(run_dir).total()["steps"] == 2
