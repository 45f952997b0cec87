import json
import math
import resource
import signal

import pytest

import truetally as tt


def log(folder, steps, value=1, saved=None):
    """Log a window for each step, and return the state after each."""
    tally, states = tt.Tally(folder, sinks=[]), {}
    if saved:
        tally.load_state_dict(saved)
    for step in steps:
        tally.sum("n", value)
        tally.flush(step)
        states[step] = tally.state_dict()
    return states


def contents(folder, **options):
    return [(report.step, report["n"]) for report in tt.read(folder, **options)]


def test_nan_infinities_and_undefined_are_strict_json_and_read_back_apart(tmp_path):
    tally = tt.Tally(tmp_path, sinks=[])
    for name in ("nan", "inf", "-inf"):
        tally.mean(name, float(name))
    tally.mean("none", 1.0, 0)
    tally.sum("naïve\n\udc80", 0.0)
    written = tally.flush(1)

    for line in (tmp_path / "tally.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    (report,) = tt.read(tmp_path / "tally.jsonl")
    assert math.isnan(report["nan"]) and not isinstance(report["nan"], tt.Undefined)
    assert (report["inf"], report["-inf"]) == (math.inf, -math.inf)
    assert report["none"].reason == written["none"].reason
    assert report == written and repr(report) == repr(written)
    assert repr(tt.read(tmp_path).total()) == repr(written)


def test_any_span_merges_exactly_and_derived_values_are_computed_anew(tmp_path):
    tally = tt.Tally(tmp_path, sinks=[])
    tally.derive("double", lambda report: 2 * report["loss"])
    for step, (total, weight) in enumerate([(9, 9), (4, 1), (6, 3), (9, 9)], start=1):
        tally.loss("loss", total=total, weight=weight)
        tally.flush(step)
    run = tt.read(tmp_path)
    assert [report["double"] for report in run] == [2, 8, 4, 2]
    assert run.total(1, 3)["loss"] == 2.5 and "double" not in run.total()
    run.derive("triple", lambda report: 3 * report["loss"])
    assert (run.total(start=1, stop=3)["triple"], run[1]["triple"]) == (7.5, 12)
    assert run.total().seconds == pytest.approx(tally.total().seconds)


def test_a_new_run_in_a_used_folder_keeps_the_old_one(tmp_path):
    log(tmp_path, [1, 2])
    log(tmp_path, [1], value=5)
    assert contents(tmp_path) == contents(tmp_path, run=1) == [(1, 5)]
    assert contents(tmp_path, run=0) == [(1, 1), (2, 1)]
    with pytest.raises(tt.InputError, match="no run 2"):
        tt.read(tmp_path, run=2)


def test_a_resume_supersedes_later_windows_even_after_half_a_line(tmp_path):
    saved = log(tmp_path, range(1, 6))
    file = tmp_path / "tally.jsonl"
    cut = file.read_bytes()[:-60]
    file.write_bytes(cut)
    log(tmp_path, range(4, 7), value=2, saved=saved[3])
    with pytest.warns(tt.TallyWarning, match="skipped 1 damaged line"):
        assert contents(tmp_path) == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert file.read_bytes().startswith(cut)


def test_going_back_to_an_abandoned_checkpoint_brings_its_own_windows_back(tmp_path):
    saved = log(tmp_path, [1, 2, 3])
    log(tmp_path, [2, 3], value=2, saved=saved[1])
    log(tmp_path, [4], value=3, saved=saved[3])
    assert contents(tmp_path) == [(1, 1), (2, 1), (3, 1), (4, 3)]


def test_loading_a_checkpoint_without_a_flush_leaves_the_log_alone(tmp_path):
    tally = tt.Tally(tmp_path, sinks=[])
    tally.sum("n", 1)
    saved = tally.state_dict()
    tally.flush(1)
    before = (tmp_path / "tally.jsonl").read_bytes()
    with tt.Tally(tmp_path, sinks=[]) as other:
        other.load_state_dict(saved)
    assert (tmp_path / "tally.jsonl").read_bytes() == before


def test_a_full_disk_warns_and_the_log_catches_up(tmp_path):
    tally = tt.Tally(tmp_path, sinks=[])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.warns(tt.TallyWarning, match="held until it works"):
            for step in (1, 2, 3):
                tally.sum("n", step)
                tally.flush(step)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    tally.close()
    with pytest.warns(tt.TallyWarning, match="skipped 1 damaged line"):
        assert contents(tmp_path) == [(1, 1), (2, 2), (3, 3)]


def test_a_run_without_a_flush_is_empty(tmp_path):
    tt.Tally(tmp_path).close()
    assert len(tt.read(tmp_path)) == 0 and isinstance(tt.read(tmp_path).total()["n"], tt.Undefined)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("hello\n", "not a"), ('{"truetally": 99}\n', "upgrade truetally")],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "tally.jsonl").write_text(content)
    with pytest.raises(tt.InputError, match=message):
        tt.read(tmp_path)
