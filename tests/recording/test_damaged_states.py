"""Whatever a saved state holds, it is refused by name or it works."""

import json
import random
import warnings
import zlib

import pytest
from fuzzing import places

import truetally as tt

JUNK = [None, True, -1, 2**70, 0.5, "", "x", [], [[]], [1, 2], {}, {"x": 1}, {"float": "nan"}]
JUNK += [{"dict": [[1, 2]]}, {"dict": [["", "x"]]}, {"int": "zz"}, {"undefined": 1}, ["sum", {}]]


def record(tally):
    with tally.phase("train"), tally.step() as step:
        step.discard("overflow")
    with tally.timer("timer"):
        tally.loss("loss", 1.5, weight=2)
        tally.rate("tokens", 3)
        tally.max("max", 1)
        tally.distribution("lengths", [1, 2, 300])
        tally.add("bleu", tt.text.bleu(["a b"], ["a b"]))


def test_a_state_with_junk_behind_a_valid_checksum():
    source = tt.Tally(sinks=[], clock=iter(range(99)).__next__)
    record(source)
    source.flush(1)
    record(source)
    saved, rng, refused = source.state_dict(), random.Random(0), 0
    for _ in range(1500):
        content = json.loads(saved["payload"][8:])
        node, key = rng.choice(list(places(content)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(JUNK)
        text = json.dumps(content)
        tally = tt.Tally(sinks=[])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tt.TallyWarning)
            try:
                tally.load_state_dict(saved | {"payload": f"{zlib.crc32(text.encode()):08x}{text}"})
            except tt.InputError:
                refused += 1
                continue
            record(tally)
            tally.sum("fresh", 1)
            assert tally.flush(2)["fresh"] == tally.total().to_dict()["fresh"] == 1
            tt.Tally(sinks=[]).load_state_dict(tally.state_dict())
    assert 0 < refused < 1500


def test_a_payload_of_any_type_or_depth_is_refused():
    deep = "[" * 100_000
    for payload in (*JUNK, b"bytes", "\udc80" * 9, f"{zlib.crc32(deep.encode()):08x}{deep}"):
        with pytest.raises(tt.InputError, match="damaged"):
            tt.Tally(sinks=[]).load_state_dict({"format": 1, "payload": payload})
