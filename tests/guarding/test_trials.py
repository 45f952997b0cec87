"""Planted faults are found in time and healthy runs raise nothing, on real ranks.

All ranks agree, the log gives the same findings, and the weights are those of an unguarded run.
"""

import pytest
from devices import needs_fsdp_on_cpu
from ranks import on_ranks

from scorecard.guard import faults, healthy, mistakes, trials
from truetally.analysis.detectors import KINDS

pytestmark = needs_fsdp_on_cpu


def run_all(rank, size, folder):
    return trials.run_all(rank, trials.WORLDS[size], folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    done = {}

    def of(size, case):
        if size not in done:
            done[size] = None  # a failure is not tried again for each case
            done[size] = on_ranks(size, run_all, size, tmp_path_factory.mktemp("runs"), timeout=580)
        return [rank[trials.name_of(case)] for rank in done[size]]

    return of


def cases_of(module):
    sized = [(2, case) for case in module.ON_TWO_RANKS] + [(4, c) for c in module.ON_FOUR_RANKS]
    return [pytest.param(size, case, id=f"{size}-{trials.name_of(case)}") for size, case in sized]


@pytest.mark.parametrize(("size", "case"), cases_of(faults))
def test_a_planted_fault_gives_one_finding_in_time(size, case, results):
    assert list(trials.complaints(results(size, case))) == []


@pytest.mark.parametrize(("size", "case"), cases_of(healthy))
def test_a_healthy_run_raises_no_alarm_and_keeps_its_weights(size, case, results):
    assert list(trials.complaints(results(size, case))) == []


def test_every_kind_of_finding_has_a_planted_fault():
    assert {fault.kind for fault, _ in faults.ON_TWO_RANKS} | set(mistakes.SCRIPTS) == set(KINDS)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ((faults.NeverCleared, {"kind": None}), "the alarms are {'stale-gradient': 5}"),
        ((healthy.Plain, {"kind": "eval-mode"}), "the alarms are {}"),
        ((faults.NeverCleared, {"names": ("Step 7",)}), "the finding lacks"),
    ],
)
def test_a_false_alarm_a_miss_and_a_wrong_finding_are_complained_of(case, words, tmp_path):
    (trial,) = trials.run_all(0, [(case[0], {**case[1], "layout": "single"})], tmp_path).values()
    assert [words in complaint for complaint in trials.complaints([trial])] == [True]
