"""Each format's own samples."""

import pytest

from truetally.importers.formats import FORMATS

SAMPLES = [(each, sample) for each in FORMATS for sample in each.samples]


@pytest.mark.parametrize(("kind", "sample"), SAMPLES, ids=[each.name for each, _ in SAMPLES])
def test_a_formats_sample_gives_its_figures(read, kind, sample):
    run = read(sample.text)
    found = {report.step: report for report in run}
    for step, figures in sample.figures.items():
        assert {key: found[step].get(key) for key in figures} == figures
    assert (run.source.format, run.source.runs, run.unused) == (kind.name, 1, None)
