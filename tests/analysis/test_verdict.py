"""A verdict says what it saw, in `check`, `--json`, `show` and the page alike."""

import html
import json
import math

import pytest

import truetally as tt
from truetally.analysis import check
from truetally.cli import main
from truetally.redaction import redacted
from truetally.runlog import Failure, Unused
from truetally.states import Invalid

CLEAN = "No problems found"


@pytest.fixture
def outputs(capsys, tmp_path, monkeypatch):
    """Returns the exit status, and what each command says of a path or of a `Run`."""

    def outputs(run, *options):
        if isinstance(run, tt.Run):
            monkeypatch.setattr("truetally.cli.reading.read_all", lambda *_, **__: [run])
        said, path = {}, "made-up" if isinstance(run, tt.Run) else str(run)
        for command in ("show", "check --json", "check"):
            status = main([*command.split(), path, *options])
            said[command] = capsys.readouterr().out
        main(["report", path, "-o", str(page := tmp_path / "page.html"), *options])
        capsys.readouterr()
        said["page"] = html.unescape(page.read_text("utf-8").partition("</main>")[0])
        return status, said

    return outputs


def run_of(count=30, keys=("loss",), **facts):
    steps = range(1, count + 1)
    return tt.Run((tt.Report(values=dict.fromkeys(keys, 9 / n), step=n) for n in steps), **facts)


def kinds(said):
    return [finding["kind"] for finding in json.loads(said["check --json"])["findings"]]


def test_a_judged_run_that_lived_is_called_clean_everywhere(outputs):
    status, said = outputs(run_of())
    assert status == 0 and all(CLEAN in text for text in said.values())
    assert json.loads(said["check --json"])["judged"] == {"training loss": ["loss"]}


@pytest.mark.parametrize(
    ("run", "status"),
    [
        (run_of(keys=("acc", "J")), 1),
        (run_of(keys=("d_loss", "g_loss")), 0),
        (run_of(5), 0),
        (run_of(0), 0),
        (run_of(errors=[Failure("traceback", "KeyError: 1", 31, 30)]), 1),
        (run_of(errors=[Failure("traceback", "KeyError: 1", 31, 30)], finished=True), 0),
        (run_of(3, unused=Unused(300, 2, "it 1 cost~3")), 1),
    ],
)
def test_no_other_run_is(outputs, run, status):
    found, said = outputs(run)
    assert found == status and not any(CLEAN in text for text in said.values())


def test_unused_lines_are_counted_and_the_first_is_quoted(outputs):
    status, said = outputs(run_of(unused=Unused(3, 1204, "<b> loss ~ 2.5 token=abc123")))
    text = "<b> loss ~ 2.5 token=***"
    assert json.loads(said.pop("check --json"))["unused"] == {
        "count": 3,
        "line": 1204,
        "text": text,
    }
    told = f'3 lines had a loss and were not used. The first is line 1,204: "{text}"'
    assert status == 0 and all(told in text for text in said.values())


@pytest.mark.parametrize(("method", "options"), [("loss", []), ("mean", ["--loss=drift"])])
def test_our_own_loss_is_judged_whatever_its_name(outputs, tmp_path, method, options):
    with tt.Tally(tmp_path / "run", sinks=[]) as tally:
        for step in range(41):
            getattr(tally, method)("drift", 1.2 + 0.4 * step, weight=8)
            tally.flush(step)
    assert kinds(outputs(tmp_path / "run", *options)[1]) == ["divergence"]
    if options:
        (finding,) = check(tt.read(tmp_path / "run"))
        assert (finding.kind, finding.severity) == ("unjudged", "warning")
        assert "The keys are drift." in finding.message and "--loss KEY" in finding.message
        with pytest.raises(tt.InputError, match="no key 'ce'; the loss may be drift"):
            tt.read(tmp_path / "run", loss="ce")


def test_a_loss_that_could_not_be_weighted_is_no_nan_and_no_loss():
    states = {"loss": Invalid("its weight is unknown")}
    (finding,) = check(tt.Run(tt.Report(states, step=step) for step in range(30)))
    assert finding.kind == "unjudged" and "no value: its weight is unknown" in finding.message


def test_a_deaths_quote_keeps_no_secret(outputs):
    line = "HTTPError: 403 for url: https://ann:hunter2@host/x.bin?X-Amz-Signature=f00d&v=2"
    _, said = outputs(run_of(errors=[Failure("traceback", line, 31, 30)]))
    assert not any("hunter2" in text or "f00d" in text for text in said.values())
    assert all("https://***@host/x.bin" in said[name] for name in ("check --json", "page"))


@pytest.mark.parametrize(
    "line",
    [
        "s3://key:SECRET/with@signs@bucket/file",
        "https://SECRET@github.com/a/b",
        "cut short at postgres://ann:SECRET",
        "Max retries exceeded with url: /ckpt?sv=1&sig=SECRET (Caused by a timeout)",
        "https://host/cb#access_token=SECRET",
        "{'Authorization': 'Bearer SECRETSECRETSECRET'}",
        "Command '['train', '--api-key=SECRET']' failed",
        "Command '['train', '--hf_token', 'SECRET']' failed",
        "HF_TOKEN=SECRET",
        "Invalid credentials hf_SECRETSECRETSECRETSECRET",
        f"{'x' * 225} https://SECRET:b@host",
    ],
)
def test_secrets_are_hidden(line):
    assert "SEC" not in redacted(line)


@pytest.mark.parametrize(
    "line", ["tcp://10.0.0.1:29500 refused", "http://[::1]:80/a", "max_new_tokens=5, tokenizer: x"]
)
def test_other_text_is_left_as_it_is(line):
    assert redacted(line) == line


def test_an_interrupted_run_is_not_excused_by_its_last_words():
    errors = [Failure("killed", "KeyboardInterrupt", 31, 30)]
    (finding,) = check(run_of(errors=errors, finished=True, planned_steps=300))
    assert (finding.kind, finding.step, finding.severity) == ("died", 30, "warning")


def test_adversaries_may_rise_but_not_explode():
    def alarms(growth):
        rows = ({"d_loss": math.exp(-n), "g_loss": growth**n} for n in range(40))
        run = tt.Run(tt.Report(values=row, step=n) for n, row in enumerate(rows))
        return [(f.kind, f.key) for f in check(run) if f.is_alarm]

    assert (alarms(1.05), alarms(1.5)) == ([], [("divergence", "g_loss")])
