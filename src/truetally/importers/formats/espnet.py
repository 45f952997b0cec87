"""ESPnet's trainer."""

from truetally.importers.records import Format, Sample

ESPNET = Format(
    "ESPnet",
    signs=(
        r"\b(?P<epoch>\d+)epoch:train:\d+-(?P<batch>\d+)batch: ",
        r"\b(?P<epoch>\d+)epoch results: ",
    ),
    is_alone=True,
    samples=(
        Sample(
            "INFO: 1epoch:train:1-50batch: loss=3.5\nINFO: 1epoch:train:51-100batch: loss=2.5\n"
            "INFO: 1epoch results: [train] loss=3.0, [valid] loss=2.75\n"
            "INFO: 2epoch:train:1-50batch: loss=1.5",
            {100: {"loss": 2.5, "epoch/loss": 3.0, "valid/loss": 2.75}, 150: {"loss": 1.5}},
        ),
    ),
)
