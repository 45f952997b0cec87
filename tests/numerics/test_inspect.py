"""`truetally inspect` on files that torch and safetensors write, and on a real model."""

import argparse
import json
import math

import pytest
import torch
from safetensors.torch import save_file

import truetally as tt
from truetally.cli import main
from truetally.numerics import measure, quantize, watch


def tensors():
    noise = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    return {
        "signs": noise.sign(),
        "noise": noise.bfloat16(),
        "spoiled\x1b[31m": torch.tensor([1, math.nan]),
        "zeros": torch.zeros(4),
        "ids": torch.arange(4),
    }


def inspect(capsys, *words):
    assert main(["inspect", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def sharded(folder):
    names = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors())}
    for file in set(names.values()):
        save_file({name: x for name, x in tensors().items() if names[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy", "folder", "index"])
def test_the_worst_come_first_each_with_its_narrowest_target(tmp_path, capsys, kind):
    path = tmp_path / "checkpoint"
    if kind == "safetensors":
        save_file(tensors(), path)
    elif kind in ("torch", "legacy"):
        torch.save(tensors(), path, _use_new_zipfile_serialization=kind == "torch")
    else:
        sharded(tmp_path)
        path = tmp_path if kind == "folder" else tmp_path / "model.safetensors.index.json"
    found = inspect(capsys, path, "--target", "bf16,mxfp8", "e2m1")
    verdicts = [(tensor["name"][:7], tensor["narrowest"]) for tensor in found["tensors"]]
    assert verdicts[:2] == [("spoiled", None), ("noise", "mxfp8")]
    assert sorted(verdicts[2:]) == [("signs", "e2m1"), ("zeros", "e2m1")]
    assert found["tensors"][1]["targets"]["mxfp8"] == measure(tensors()["noise"], "mxfp8").read()
    assert (found["skipped"], found["total"]["bf16"]["count"]) == (["ids"], 2 * 4096 + 6)


def test_the_table_follows_min_snr_and_keeps_names_inert(tmp_path, capsys):
    torch.save({"model": tensors(), "step": 3}, tmp_path / "last.pt")
    assert main(["inspect", str(tmp_path), "--min-snr", "40", "--top", "2"]) == 0
    out = capsys.readouterr().out
    rows = {line.split()[0]: line for line in out.splitlines() if line}
    assert rows["model.noise"].endswith("bf16") and "2 more" in out and "\x1b" not in out
    assert rows[r"model.spoiled\x1b[31m"].endswith("1 NaN or inf")
    assert main(["inspect", str(tmp_path), "--match", "noise|signs", "--min-snr", "15"]) == 0
    assert "serves every tensor is mxfp4" in capsys.readouterr().out


def refusal(capsys, *words):
    assert main(["inspect", *map(str, words)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    return err


@pytest.mark.parametrize("share", [0.001, 0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(tmp_path, capsys, share):
    save_file(tensors(), tmp_path / "a.safetensors")
    torch.save(tensors(), tmp_path / "b.pt")
    torch.save(tensors(), tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
        assert f"{path.name} is truncated" in refusal(capsys, path)


def test_other_bad_input_is_named(tmp_path, capsys):
    file = tmp_path / "file"
    assert "No such file" in refusal(capsys, file)
    assert "holds no checkpoint" in refusal(capsys, tmp_path)
    for content, cause in [
        (b"", "is empty"),
        (b"step,loss\n", "is neither a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        file.write_bytes(content)
        assert cause in refusal(capsys, file)
    torch.save({"args": argparse.Namespace()}, file)
    assert "refers to argparse.Namespace" in refusal(capsys, file)
    torch.save({"ids": torch.arange(3)}, file)
    assert "no floating-point tensor" in refusal(capsys, file)
    sharded(tmp_path)
    assert "did you mean 'mxfp8'" in refusal(capsys, tmp_path, "--target", "mxfp-8")
    assert "no tensor matches 'nois_'" in refusal(capsys, tmp_path, "--match", "nois_")
    (tmp_path / "part1.safetensors").unlink()
    assert "part1.safetensors, which is missing" in refusal(capsys, tmp_path)


@pytest.fixture(scope="module")
def distilgpt2():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
        return hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be had: {error}")


def test_distilgpt2_is_inspected(distilgpt2, capsys):
    found = inspect(capsys, distilgpt2, "--target", "mxfp8", "bf16")
    assert found["total"]["mxfp8"]["count"] > 81e6
    embedding = next(tensor for tensor in found["tensors"] if "wte" in tensor["name"])
    assert (embedding["shape"], embedding["narrowest"]) == ([50257, 768], "mxfp8")


def test_distilgpt2_is_watched_forward_and_backward(distilgpt2):
    from transformers import GPT2LMHeadModel

    model, tally = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), tt.Tally(sinks=[])
    ids = torch.tensor([[464, 2068, 7586, 21831, 18045, 625]])
    with watch(
        model, tally, tensors=["activation", "gradient", "wgrad"], target="mxfp8"
    ) as watcher:
        model(ids, labels=ids).loss.backward()
    report, layer = tally.flush(1), model.transformer.h[3].mlp.c_fc
    assert len(watcher.layers) == 40
    assert all(report[f"numerics/{name}/gradient/snr_db"] > 20 for name in watcher.layers)
    assert report.states["numerics/transformer.h.3.mlp.c_fc/wgrad"] == measure(
        layer.weight.grad, "mxfp8"
    )

    fake = {"gemms": ["fprop"], "tensors": ["weight"], "quant_format": "MXFP8E4M3"}
    x = torch.randn(2, 768)
    with watch(model, tally, config={"s": {"layers": {"layer_types": "c_fc"}, "FakeQuant": fake}}):
        expected = x @ quantize(layer.weight, "mxfp8", axis=0) + layer.bias
        torch.testing.assert_close(layer(x), expected)
