import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import on_ranks

import truetally as tt


def test_a_resumed_run_has_the_old_total_and_the_new_speed(tally, clock):
    tally.rate("tokens", 1_000_000)
    tally.reset("epoch")
    clock.now = 500
    tally.flush(1)
    saved = tally.state_dict()

    resumed = tt.Tally(sinks=[], clock=clock)
    clock.now = 9000  # loading the model takes a while
    resumed.load_state_dict(saved)
    resumed.rate("tokens", 100)
    clock.now += 1
    assert resumed.flush(2)["tokens/per_s"] == 100
    assert resumed.total()["tokens"] == resumed.total("epoch")["tokens"] == 1_000_100
    assert resumed.total().seconds == 501


def work(tally, rank, world_size, batches):
    for batch in list(batches)[rank::world_size]:
        tally.loss("loss", math.sqrt(batch + 2), weight=batch + 1)
        tally.sum("huge", 2**70 + batch)
        tally.distribution("lengths", [batch, 2 * batch])
        tally.add("bleu", tt.text.bleu([f"a b c {batch % 2} d"], ["a b c 1 d"]))


@pytest.mark.parametrize("through", ["torch.save", "torch.distributed.checkpoint"])
def test_a_window_saved_on_two_ranks_resumes_on_three(tmp_path, through):
    def before(rank):
        tally = tt.Tally(tmp_path / "run", sinks=[])
        work(tally, rank, 2, range(5))
        tally.flush(1)
        work(tally, rank, 2, range(5, 8))
        with pytest.warns(tt.TallyWarning, match=r"call share\(\)"):
            tally.state_dict()
        tally.share()
        saved = tally.state_dict()
        if through != "torch.save":
            dcp.save({"tally": tally}, checkpoint_id=tmp_path / "saved")
        elif rank == 1:
            torch.save(saved, tmp_path / "saved")
        work(tally, rank, 2, range(100, 104))  # lost in the crash
        tally.flush(2)
        return saved

    def after(rank):
        tally = tt.Tally(tmp_path / "run", sinks=[])
        if through == "torch.save":
            tally.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
        else:
            dcp.load({"tally": tally}, checkpoint_id=tmp_path / "saved")
        assert tally.peek()["loss/weight"] == 6 + 7 + 8
        work(tally, rank, 3, range(8, 12))
        return tally.flush(2), tally.total()

    first, second = on_ranks(2, before)
    assert first == second
    for window, total in on_ranks(3, after):
        for report, batches in ((window, range(5, 12)), (total, range(12))):
            direct = tt.Tally(sinks=[])
            work(direct, 0, 1, batches)
            assert report.to_dict() == pytest.approx(direct.peek().to_dict(), rel=1e-14)
            assert report["huge"] == direct.peek()["huge"]
    run = tt.read(tmp_path / "run")
    assert [report.step for report in run] == [1, 2] and run.total() == total


def test_a_distributed_checkpoint_loads_though_the_ranks_states_differ(tmp_path):
    def before_any_flush(rank):
        tally = tt.Tally(sinks=[])
        dcp.save({"tally": tally}, checkpoint_id=tmp_path)
        dcp.load({"tally": tally}, checkpoint_id=tmp_path)
        tally.sum("n", 1)
        return tally.flush(1)["n"]

    assert on_ranks(2, before_any_flush) == [2, 2]


def test_loading_on_one_rank_only_is_noticed():
    def resume(rank):
        old, tally = tt.Tally(sinks=[]), tt.Tally(sinks=[])
        old.flush(1)
        if rank == 0:
            tally.load_state_dict(old.state_dict())
        with pytest.warns(tt.TallyWarning, match="same state_dict on every rank"):
            return tally.flush(2).step

    assert on_ranks(2, resume) == [2, 2]


def test_a_kind_that_changed_across_a_restart_is_noticed(tally):
    old = tt.Tally(sinks=[])
    old.mean("x", 1.0)
    old.flush(1)
    tally.load_state_dict(old.state_dict())
    tally.loss("x", 2.0, weight=1)
    with pytest.warns(tt.TallyWarning, match="cannot merge Mean with Loss"):
        assert tally.flush(2)["x"] == 2.0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: {}, "not a Tally's state_dict"),
        (lambda saved: saved | {"format": 2}, "upgrade truetally"),
        (lambda saved: saved | {"payload": saved["payload"][:-9]}, "damaged"),
        (lambda saved: saved | {"payload": saved["payload"].replace("77", "78")}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(tally, damage, message):
    tally.sum("n", 77)
    with pytest.raises(tt.InputError, match=message):
        tally.load_state_dict(damage(tally.state_dict()))
    assert tally.flush(1)["n"] == 77


def test_sinks_hear_of_a_rewind_before_the_next_report():
    class Listens(list):
        def write(self, report):
            self.append(report.step)

        def rewind(self, step):
            self.append(f"back to {step}")

    sink = Listens()
    tally = tt.Tally(sinks=[sink])
    tally.flush(1)
    saved = tally.state_dict()
    tally.flush(2)
    tally.load_state_dict(saved)
    tally.flush(2)
    assert sink == [1, 2, "back to 1", 2]
