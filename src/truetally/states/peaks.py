"""Dense peak FLOP/s of GPUs, from their makers' data sheets.

The sheets headline the figures with 2:4 sparsity, which are twice these and halve the MFU.
"""

import functools
import re
import sys
from typing import Any

_DTYPES = {
    "fp32": "fp32",
    "float32": "fp32",
    "tf32": "tf32",
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "fp8": "fp8",
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8",
    "float8_e5m2": "fp8",
    "float8_e5m2fnuz": "fp8",
}
_COLUMNS = ("fp32", "tf32", "bf16", "fp16", "fp8")

# Whole names, as the driver gives them, so that a variant or a MIG slice is never taken for the
# full card. In TFLOP/s.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"GB[23]00": (None, 1250, 2500, 2500, 5000),
    r"B300( SXM6 \w+)?": (75, 1125, 2250, 2250, 4500),
    r"B200": (None, None, 2250, 2250, 4500),
    r"H[18]00 80GB HBM3|H800|H200|GH200 \w+": (66.9, 494.7, 989.5, 989.5, 1979),
    r"H[12]00 NVL": (60, 417.5, 835.5, 835.5, 1670.5),
    r"H100 PCIe": (51.2, 378, 756, 756, 1513),
    r"H20(-3e)?": (None, 74, 148, 148, 296),
    r"A[18]00(-SXM4-|-PCIE-| )\d\dGB( PCIe)?": (19.5, 156, 312, 312, None),
    r"A10": (31.2, 62.5, 125, 125, None),
    r"A10G": (35, None, 70, 70, None),
    r"RTX A6000": (38.7, 77.4, 154.8, 154.8, None),
    # Training accumulates in float32, at which a GeForce card has half of its headline speed.
    r"GeForce RTX 4090": (82.6, 82.6, 165.2, 165.2, 330.3),
    r"L40S": (91.6, 183, 362, 362, 733),
    r"L40": (90.5, 90.5, 181, 181, 362),
    r"L4": (30.3, 60, 121, 121, 242),
    r"V100-SXM2-\d\dGB": (15.7, None, None, 125, None),
    r"V100-PCIE-\d\dGB": (14, None, None, 112, None),
    r"T4": (8.1, None, None, 65, None),
    r"Instinct MI355X": (157.3, None, 2516.6, 2516.6, 5033.2),
    r"Instinct MI3(00|25)X": (163.4, 653.7, 1307.4, 1307.4, 2614.9),
}


def peak_flops(device_name: str, dtype: Any = "bf16") -> float | None:
    """Return a GPU's dense peak in FLOP/s, or `None` if the table does not have it.

    >>> peak_flops("NVIDIA H100 80GB HBM3") / 1e12, peak_flops("Tesla T4", "bf16")
    (989.5, None)
    """
    column = dtype_name(dtype)
    for pattern, row in _PEAKS.items():
        if re.fullmatch(rf"(NVIDIA |Tesla |AMD )?({pattern})", device_name):
            teraflops = row[_COLUMNS.index(column)]
            return None if teraflops is None else teraflops * 1e12
    return None


def dtype_name(dtype: Any) -> str:
    """Return the table's name for a torch dtype, or for any of its usual names."""
    name = f"{dtype}".replace("torch.", "")
    if name not in _DTYPES:
        raise ValueError(f"no peak is known for the dtype {dtype}; choose from {_COLUMNS}")
    return _DTYPES[name]


_looked_up = functools.cache(peak_flops)


def current(dtype: Any) -> float | str:
    """Return the peak of the GPU that this process uses, or the reason that there is none."""
    torch = sys.modules.get("torch")
    name = torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else "this CPU"
    return _looked_up(name, dtype) or f"the {dtype} peak of {name} is not known; pass peak="
