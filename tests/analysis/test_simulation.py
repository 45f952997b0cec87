"""A small sample of the simulation. `python -m scorecard.verdicts` runs all of it."""

import pytest

from scorecard import verdicts


@pytest.mark.parametrize(("names", "most"), [(verdicts.HEALTHY, 0.01), (verdicts.FAULTS, 0.05)])
def test_few_verdicts_are_wrong(monkeypatch, names, most):
    monkeypatch.setattr(verdicts, "LENGTHS", (30, 100, 400))
    outcomes = [outcome for name in names for outcome in verdicts.outcomes(name, range(4))]
    wrong = [outcome for outcome in outcomes if not outcome.is_right]
    assert len(wrong) <= most * len(outcomes), wrong
