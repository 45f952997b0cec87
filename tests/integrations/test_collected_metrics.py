"""Metrics of every family of torchmetrics give under `collect` what they give in one process."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from ranks import on_ranks
from torchmetrics import (
    classification,
    clustering,
    image,
    nominal,
    regression,
    retrieval,
    segmentation,
    text,
)
from torchmetrics.audio import ScaleInvariantSignalNoiseRatio
from torchmetrics.text.rouge import ROUGEScore

import truetally as tt
from truetally.states.collected import flattened

ROWS = 41


def cases():
    """Return each metric with its columns."""
    torch.manual_seed(0)
    x, classes, queries = torch.rand(ROWS), torch.randint(3, (ROWS,)), torch.randint(5, (ROWS,))
    y, logits, hits = x + torch.rand(ROWS), torch.randn(ROWS, 3), (torch.rand(ROWS) < x).long()
    masks, pictures = torch.randint(3, (2, ROWS, 4, 4)), torch.rand(2, ROWS, 1, 12, 12)
    words = torch.randint(4, (2, ROWS, 9)).tolist()
    said, meant = ([" ".join("abcd"[w] for w in row) for row in side] for side in words)
    references = [[sentence] for sentence in meant]
    accuracy = classification.MulticlassAccuracy(3, average=None)
    return [
        (regression.PearsonCorrCoef(), x, y),
        (regression.SpearmanCorrCoef(), x, y),
        (regression.KendallRankCorrCoef(t_test=True), x, y),
        (regression.ConcordanceCorrCoef(), x, y),
        (regression.R2Score(), x, y),
        (regression.CosineSimilarity("mean"), logits, logits.exp()),
        (regression.MeanSquaredError() ** 0.5, x, y),
        (retrieval.RetrievalMRR(), x, hits, queries),
        (retrieval.RetrievalNormalizedDCG(top_k=3), x, classes, queries),
        (retrieval.RetrievalMAP(), x, hits, queries),
        (ROUGEScore(rouge_keys=("rouge1", "rouge2", "rougeL")), said, meant),
        (text.BLEUScore(), said, references),
        (text.CHRFScore(), said, references),
        (text.WordErrorRate(), said, meant),
        (text.Perplexity(), logits[:, None], classes[:, None]),
        (segmentation.DiceScore(3, input_format="index", average="macro"), *masks),
        (segmentation.MeanIoU(3, input_format="index"), *masks),
        (classification.BinaryCalibrationError(), x, hits),
        (classification.MulticlassCalibrationError(3), logits, classes),
        (classification.BinaryAUROC(), x, hits),
        (classification.MulticlassAveragePrecision(3), logits, classes),
        (classification.MulticlassConfusionMatrix(3), logits, classes),
        (clustering.AdjustedRandScore(), classes, queries),
        (clustering.CalinskiHarabaszScore(), logits, classes),
        (nominal.TheilsU(5), classes, queries),
        (image.StructuralSimilarityIndexMeasure(), *pictures),
        (image.PeakSignalNoiseRatio(1.0), *pictures),
        (ScaleInvariantSignalNoiseRatio(), logits, logits.exp()),
        (torchmetrics.MaxMetric(), x),
        (torchmetrics.ClasswiseWrapper(accuracy.clone(), ["a", "b", "c"]), logits, classes),
        (
            torchmetrics.MetricCollection(
                [accuracy, classification.MulticlassF1Score(3), classification.MulticlassAUROC(3)]
            ),
            logits,
            classes,
        ),
    ]


def collected(rank, world_size):
    tally = tt.Tally(sinks=[])
    busy = range(min(1, world_size - 1), world_size)  # the first rank has nothing, and never calls
    for number, (metric, *columns) in enumerate(cases()):
        for batch, start in enumerate(range(0, ROWS, 8)):
            if busy[batch % len(busy)] == rank:
                tally.collect(f"{number}", metric, *(part[start : start + 8] for part in columns))
    report = tally.flush(1)
    if rank:
        pearson = regression.PearsonCorrCoef(process_group=dist.group.WORLD)
        pearson.update(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 1.0]))
        tally.collect("used", pearson, [1.0, 2.0], [1.0, 3.0])
    used = tally.flush(2)["used"]
    assert not rank or (used == pytest.approx(1) and pearson.update_count == 1)
    return report


@pytest.mark.filterwarnings("ignore:Metric .* will save all")
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_metric_has_its_one_process_value(world_size):
    expected = {}
    for number, (metric, *columns) in enumerate(cases()):
        metric.update(*columns)
        expected |= flattened(metric.compute(), f"{number}")
    reports = on_ranks(world_size, collected, world_size)
    assert all(report == reports[0] for report in reports)
    # Rows come rank by rank, and a float32 sum depends a little on its order.
    assert reports[0].to_dict() == pytest.approx(
        expected, rel=1e-5 if world_size == 3 else 0, abs=0
    )


def test_batches_may_differ_in_width():
    tally, ours, stock = tt.Tally(sinks=[]), text.Perplexity(), text.Perplexity()
    for width in (3, 5, 3):
        batch = torch.randn(2, width, 7), torch.randint(7, (2, width))
        stock.update(*batch)
        tally.collect("perplexity", ours, *batch)
    assert tally.flush(1)["perplexity"] == pytest.approx(stock.compute().item(), rel=1e-5)
