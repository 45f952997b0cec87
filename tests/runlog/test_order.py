"""Logs whose windows are interleaved, out of step order, missing, or beyond a limit."""

import gzip
import json
import tracemalloc

import pytest

import truetally as tt
from truetally import limits
from truetally.runlog import Gap, Restart, native


def flush(tally, step, value):
    tally.sum("n", value)
    tally.flush(step)


def values(folder, **options):
    return [report["n"] for report in tt.read(folder, **options)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def window(branch, number):
    figures = {"values": {"n": 1}, "elapsed": {}, "states": {"n": ["sum", {"total": 1}]}}
    return {"branch": branch, "window": number, "step": number, **figures}


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "from one checkpoint"])
def test_two_open_tallies_on_one_folder_are_two_runs(tmp_path, resumed):
    first, second, past = tt.Tally(tmp_path, sinks=[]), tt.Tally(tmp_path, sinks=[]), []
    if resumed:
        flush(first, 0, 100)
        second.load_state_dict(first.state_dict())
        past = [100]
    for step in (1, 2, 3):
        flush(first, step, step)
        flush(second, step, -step)
    assert values(tmp_path, run=0) == [*past, 1, 2, 3]
    with pytest.warns(tt.TallyWarning, match="several Tallies at once.*among 0 to 1"):
        assert values(tmp_path) == values(tmp_path, run=1) == [*past, -1, -2, -3]

    third = tt.Tally(tmp_path, sinks=[])
    third.load_state_dict(first.state_dict())
    flush(third, 4, 4)
    assert values(tmp_path, run=0) == [*past, -1, -2, -3]
    assert values(tmp_path, run=1) == [*past, 1, 2, 3, 4]
    assert tt.read(tmp_path, run=1).restarts == (Restart(3, 3),)


def test_steps_that_start_again_stay_in_the_order_written(tmp_path):
    with tt.Tally(tmp_path, sinks=[]) as tally:
        for step, value in [(1, 10), (2, 20), (1, 30), (2, 40), (1, 50)]:
            tally.last("latest", value)
            flush(tally, step, value)
    with pytest.warns(tt.TallyWarning, match=r"goes back 2 time\(s\), first from 2 to 1"):
        run = tt.read(tmp_path)
    assert [(r.step, r["n"]) for r in run] == [(1, 10), (2, 20), (1, 30), (2, 40), (1, 50)]
    assert run.total().to_dict() == {"latest": 50, "n": 150} and run.total(start=1)["n"] == 60


def test_a_total_says_when_windows_are_missing_from_its_span(tmp_path):
    with tt.Tally(tmp_path, sinks=[]) as tally:
        for step in range(1, 102):
            flush(tally, step, 1)
    lines = (tmp_path / "tally.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "tally.jsonl").write_text("".join(lines[:6] + lines[96:]))
    run = tt.read(tmp_path)
    assert run.gaps == (Gap(index=5, windows=90),)
    for span, expected in [((), 11), ((20, 30), 0), ((95, None), 6), ((None, 6), 5)]:
        with pytest.warns(tt.TallyWarning, match="not whole.*lacks 90 window.*before step 96"):
            assert run.total(*span).get("n", 0) == expected
    assert run.total(stop=5)["n"] == run.total(start=96)["n"] == 5


def test_a_resume_in_another_folder_is_not_taken_for_the_whole_run(tmp_path):
    first, second = tt.Tally(tmp_path / "a", sinks=[]), tt.Tally(tmp_path / "b", sinks=[])
    flush(first, 1, 1)
    second.load_state_dict(first.state_dict())
    flush(second, 2, 2)
    with pytest.warns(tt.TallyWarning, match="lacks 1 window"):
        assert tt.read(tmp_path / "b").total()["n"] == 2


@pytest.mark.parametrize("returning", [False, True])
def test_scattered_rewinds_put_together_only_the_run_asked_for(tmp_path, monkeypatch, returning):
    records = []
    for n in range(1000):
        header = {"truetally": 1, "run": f"r{n}", "branch": f"b{n}"}
        records += [header | {"resumes": f"b{n - 1}", "after": n}, window(f"b{n}", n + 1)]
        records += [window(f"b{n}", n + 2)]
    if returning:
        records += [window(f"b{n}", n + 3) for n in range(1000)]
    walks, standing = [], native._Branch.standing
    monkeypatch.setattr(native._Branch, "standing", lambda b: walks.append(b) or standing(b))
    run = tt.read(write(tmp_path / "log", records), run=999 * returning)
    assert [report.step for report in run] == [*range(1, 1002 + returning)] and len(walks) == 1


@pytest.mark.parametrize("start", ["", '{"truetally":1,"run":"r","branch":"b"}\n{"branch":"b'])
def test_a_small_gzip_of_one_huge_line_is_refused_without_being_held(tmp_path, start):
    path = tmp_path / "tally.jsonl.gz"
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * (1 << 20)) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(tt.InputError, match=r"limit of 8,388,608 characters.*unpack it"):
            tt.read(path)
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def test_a_long_line_of_real_figures_is_read_packed_or_not(tmp_path):
    line = window("b", 1) | {"values": {f"{n:0100}": 1 / n for n in range(1, 70_000)}}
    data = write(tmp_path / "log", [line]).read_bytes()
    (tmp_path / "log.gz").write_bytes(gzip.compress(data, 1))
    assert len(data) > 8 << 20
    assert len(tt.read(tmp_path / "log")[0]) == len(tt.read(tmp_path / "log.gz")[0]) == 69_999


@pytest.mark.parametrize("field", ["values", "states"])
def test_a_window_with_too_many_keys_is_left_out_by_name(tmp_path, monkeypatch, field):
    monkeypatch.setattr(limits, "WINDOW_KEYS", 1000)
    wide = window("b", 2)
    wide[field] = dict.fromkeys(map(str, range(2000)), wide[field]["n"])
    with pytest.raises(tt.InputError, match="line 1 has more keys than the limit of 1,000"):
        tt.read(write(tmp_path / "log", [wide]))
    with pytest.warns(tt.TallyWarning, match="line 2 has more keys than the limit of 1,000"):
        assert len(tt.read(write(tmp_path / "log", [window("b", 1), wide]))) == 1


def test_another_tools_row_with_too_many_keys_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WINDOW_KEYS", 1000)
    names = ",".join(f"key{n}" for n in range(2000))
    (tmp_path / "metrics.csv").write_text(f"step,{names}\n1{',1' * 2000}\n")
    with pytest.raises(tt.InputError, match="2,000 keys, and the limit is 1,000"):
        tt.read(tmp_path)


@pytest.mark.parametrize(("flushes", "resumes"), [(4, True), (4, False), (0, False)])
def test_a_tally_that_is_closed_late_does_not_displace_the_live_run(tmp_path, flushes, resumes):
    earlier = tt.Tally(tmp_path, sinks=[])
    for step in range(1, flushes + 1):
        earlier.sum("earlier", 1)
        earlier.flush(step)
        if step == 2:
            saved = earlier.state_dict()
    earlier.sum("earlier", 100)
    with tt.Tally(tmp_path, sinks=[]) as live:
        if resumes:
            live.load_state_dict(saved)
        live.sum("live", 1)
        live.flush(3)
        earlier.close()
        run = tt.read(tmp_path)
    assert (run.ending, run[-1]["live"], run.total().get("earlier", 0)) == (
        "running",
        1,
        2 * resumes,
    )
    assert resumes or tt.read(tmp_path, run=0).total()["earlier"] == flushes + 100
