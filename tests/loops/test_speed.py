import pytest
import torch
from devices import Clock, on_cpu, on_cuda
from torch.nn.attention.flex_attention import create_block_mask

import truetally as tt


@pytest.mark.parametrize("tensor", [on_cpu, on_cuda])
def test_real_padded_and_label_tokens_are_named_apart(tensor):
    clock = Clock()
    tally = tt.Tally(sinks=[], clock=clock)
    with tally.step():
        tt.speed.record_batch(tally, tensor([[1, 1, 1, 1], [1, 0, 0, 0]]), n_labels=tensor(2))
    clock.now = 1
    report = tally.flush(1)
    keys = ("tokens", "padded_tokens", "label_tokens", "samples", "steps")
    assert [report[f"{key}/per_s"] for key in keys] == [5, 8, 2, 2, 1]


# Two rows of four positions. The numbers tell packed sequences apart, and 0 is padding.
LAYOUTS = {
    "right": [[1, 1, 1, 1], [1, 0, 0, 0]],
    "left": [[1, 1, 1, 1], [0, 0, 0, 1]],
    "packed": [[1, 1, 2, 3], [1, 2, 2, 0]],
    "full": [[1, 1, 1, 1], [1, 1, 1, 1]],
    "an empty row": [[1, 1, 1, 0], [0, 0, 0, 0]],
}


def spellings(ids):
    """Yield the masks that models are given for these sequences."""
    yield from (ids, ids[:, None, None] > 0, ids.view(2, 1, 4))
    keys = (ids > 0)[:, None, None].expand(2, 1, 4, 4)
    own = keys & (ids[:, None, :, None] == ids[:, None, None])
    for pairs in (keys, keys.tril(), own, own.tril()):
        yield from (pairs, pairs.long(), pairs.float(), pairs[:, 0], pairs.expand(2, 3, 4, 4))
        yield torch.zeros(pairs.shape).masked_fill(~pairs, -torch.inf)
        yield (1 - pairs.bfloat16()) * -10_000
        yield (1 - pairs.half()) * torch.finfo(torch.half).min


@pytest.mark.parametrize("tensor", [on_cpu, on_cuda])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_of_a_mask_counts_the_same_tokens(tensor, layout):
    ids, tally = torch.tensor(LAYOUTS[layout]), tt.Tally(sinks=[])
    for index, mask in enumerate(spellings(ids)):
        assert torch.equal(tt.speed.token_mask(mask), ids > 0), index
        tt.speed.record_batch(tally, tensor(mask))
        report = tally.flush(index)
        counts = [report[key] for key in ("tokens", "padded_tokens", "samples")]
        assert counts == [ids.count_nonzero().item(), 8, 2], index


def test_padding_that_is_let_see_everything_is_still_padding():
    real = torch.tensor(LAYOUTS["left"]) > 0
    pairs = real[:, None, None].expand(2, 1, 4, 4).tril()
    pairs |= ~pairs.any(3, keepdim=True)
    assert torch.equal(tt.speed.token_mask({"unused": None, "full_attention": pairs}), real)


def test_a_block_mask_gives_its_real_tokens():
    ids = torch.tensor(LAYOUTS["packed"])

    def sees(sample, head, query, key):
        return (ids[sample, query] == ids[sample, key]) & (ids[sample, key] > 0) & (key <= query)

    mask = create_block_mask(sees, 2, None, 4, 4, device="cpu")
    assert torch.equal(tt.speed.token_mask(mask), ids > 0)


def test_mfu_is_against_the_dense_peak():
    clock = Clock()
    tally = tt.Tally(sinks=[], clock=clock)
    tally.flops(494.75e12, peak=tt.speed.peak_flops("NVIDIA H100 80GB HBM3", torch.bfloat16))
    clock.now = 1
    assert tally.flush(1)["flops/mfu"] == 0.5


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA A10M",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA H20 MIG 1g.12gb",
        "NVIDIA RTX 6000 Ada Generation",
    ],
)
def test_a_card_is_not_taken_for_one_with_a_similar_name(name):
    assert tt.speed.peak_flops(name) is None


@pytest.mark.parametrize(
    ("name", "with_sparsity"),
    [
        ("NVIDIA H100 NVL", 1671),
        ("NVIDIA H200 NVL", 1671),
        ("NVIDIA GB200", 5000),
        ("NVIDIA B300 SXM6 AC", 4500),
        ("NVIDIA GB300", 5000),
        ("NVIDIA A10G", 140),
        ("NVIDIA GeForce RTX 4090", 330.4),
    ],
)
def test_a_variant_has_half_of_its_own_sheets_sparse_peak(name, with_sparsity):
    assert tt.speed.peak_flops(name) == pytest.approx(with_sparsity / 2 * 1e12)


@pytest.mark.parametrize(
    ("name", "cores", "multiplications", "gigahertz"),
    [
        ("AMD Instinct MI355X", 1024, 512, 2.4),
        ("AMD Instinct MI325X", 1216, 256, 2.1),
        ("NVIDIA RTX A6000", 336, 128, 1.8),
    ],
)
def test_a_peak_is_what_the_matrix_cores_can_do(name, cores, multiplications, gigahertz):
    expected = cores * 2 * multiplications * gigahertz * 1e9
    assert tt.speed.peak_flops(name) == pytest.approx(expected, rel=1e-3)


def test_an_h20_is_no_h200():
    assert tt.speed.peak_flops("NVIDIA H20") == tt.speed.peak_flops("NVIDIA H20-3e") == 148e12


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_unknown_device_gives_no_mfu_and_no_memory():
    tally = tt.Tally(sinks=[])
    tally.flops(10)
    tt.speed.record_memory(tally)
    report = tally.flush(1)
    assert "pass peak=" in report["flops/mfu"].reason and list(report.states) == ["flops"]


def test_the_estimate_is_the_count_of_a_real_transformer():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    inputs = torch.randn(3, 16, 32, requires_grad=True)
    weights = sum(p.numel() for p in layer.parameters() if p.ndim == 2)
    estimate = tt.speed.transformer_flops(3 * 16, parameters=weights, layers=1, width=32, length=16)
    # Fused attention computes its scores again in the backward pass, which the estimate omits.
    recomputed = 2 * 32 * 16 * (3 * 16)
    assert tt.speed.count_flops(lambda: layer(inputs).sum().backward()) == estimate + recomputed
