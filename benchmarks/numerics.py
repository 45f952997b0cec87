"""All statistics of a tensor, against `torch.sum`, eager torch and `torch.compile`.

It runs on the GPU if there is one, and `--cpu` keeps it off. The two peers leave out the histogram
and the ranges of blocks and scales, and assume that every element is finite. On a CPU it also
times the first release, which it takes from git; `--release` leaves out the peers.
"""

import ctypes
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from itertools import cycle, product
from pathlib import Path
from unittest import mock

import torch
from timing import medians, minima, print_table

from truetally.numerics import MX, NVFP4, measure
from truetally.numerics.casts import plan
from truetally.numerics.cpu import launch
from truetally.numerics.measurement import scan
from truetally.numerics.targets import resolve

LARGE = 1 << 24
CASES = list(product((torch.float32, torch.bfloat16), ("e4m3", "mxfp8")))
OTHERS = [None, "fp8_current_scaling", "nvfp4", MX(axis=0), NVFP4(square=True)]
RELEASE = "3d9333c"
REPOSITORY = Path(__file__).parents[1]

# Both versions have one name, so each runs in a process that times one call for each line it reads.
TIMER = """
import sys, time, torch
from truetally.numerics import measure
torch.set_num_threads(1)
torch.manual_seed(0)
single = torch.randn(4096, 4096)
tensors = {"float32": single, "bfloat16": single.bfloat16(), "small": torch.randn(8)}
tensors["bfloat16, after a ReLU"] = tensors["bfloat16"].relu()
for line in sys.stdin:
    name, target = line.rsplit(maxsplit=1)
    start = time.process_time()
    measure(tensors[name], target)
    print(time.process_time() - start, flush=True)
"""


def by_dtype(scaled):
    return scaled.clamp(max=448).to(torch.float8_e4m3fn).float()


def by_bits(scaled):
    scaled = scaled.clamp(max=448)
    binade = (scaled.view(torch.int32) & 0x7F800000).clamp(min=121 << 23)
    large = (binade + (20 << 23)).view(torch.float32)
    return (scaled + large) - large


def count_plainly(mask):
    return mask.sum(1)


def count_in_floats(mask):
    """The compiler vectorises this, which makes its kernel several times quicker."""
    return torch.where(mask, 1.0, 0.0).sum(1)


def in_torch(x, target, rounded, count):
    x = x.float().view(-1, 2048)
    a = scaled = x.abs()
    if target == "mxfp8":
        blocks = a.view(-1, 64, 32)
        biased = ((blocks.amax(2, keepdim=True).view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(
            min=0
        )
        scale = (254 - biased << 23).view(torch.float32).expand_as(blocks).reshape(x.shape)
        scaled = a * scale
    codes = rounded(scaled)
    back = codes / scale if target == "mxfp8" else codes
    masks = (codes == 0, a == 0, scaled > 464, codes < 2**-6, x != x, a == math.inf)
    sums = [((back - a) ** 2).sum(1), *map(count, masks), x.sum(1), a.sum(1), (x * x).sum(1)]
    ends = [x.amin(1).amin(), x.amax(1).amax(), torch.where(a > 0, a, math.inf).amin(1).amin()]
    return [rows.double().sum() for rows in sums] + ends


def peers(x, target):
    """Return the eager and the compiled version, once they are seen to agree with ours."""
    torch.compiler.reset()
    eager = partial(in_torch, target=target, rounded=by_dtype, count=count_plainly)
    fused = torch.compile(in_torch, dynamic=False)
    compiled = partial(fused, target=target, rounded=by_bits, count=count_in_floats)
    ours = measure(x, target)
    for peer in (eager, compiled):
        error, flushed, zeros, *_ = peer(x)
        assert flushed - zeros == ours.underflows and math.isclose(error, ours.error, rel_tol=1e-2)
    return eager, compiled


def sample(size, dtype, device="cpu"):
    return torch.randn(size, device=device).to(dtype).view(-1, min(size, 4096))


def label(dtype, target):
    return str(dtype).removeprefix("torch."), getattr(target, "name", target) or "none"


def repeated(function, times):
    return lambda: [function() for _ in range(times)]


def against_sum(x, target):
    times = max(1, (1 << 20) // x.numel())
    calls = {"sum": x.sum, "ours": partial(measure, x, target)}
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    took = medians({name: repeated(call, times) for name, call in calls.items()}, 5, clock)
    return f"{took['ours'] / times * 1e3:.3g} ms, {took['ours'] / took['sum']:.1f}×"


def extra_mebibytes(x, target):
    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be used again, unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    measure(x, target)
    return f"{(status('VmHWM') - before) / 1024:.1f}"


def timer(source, cache):
    environment = os.environ | {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": str(cache)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", TIMER], env=environment, text=True, **pipes)


def seconds_in(process, *case):
    print(*case, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def against_release():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = ["git", "archive", f"--output={folder / 'release.tar'}", RELEASE, "src"]
        subprocess.run(archive, cwd=REPOSITORY, check=True)
        with tarfile.open(folder / "release.tar") as release:
            release.extractall(folder, filter="data")
        with (
            timer(folder / "src", folder / "a") as old,
            timer(REPOSITORY / "src", folder / "b") as new,
        ):
            first = [f"{seconds_in(process, 'small', 'e4m3'):.3g} s" for process in (old, new)]
            rows = []
            after_relu = product(["bfloat16, after a ReLU"], ("e4m3", "mxfp8"))
            for case in [*(label(*case) for case in CASES), *after_relu]:
                turns = [[seconds_in(process, *case) for process in (old, new)] for _ in range(12)]
                then, now = map(statistics.median, zip(*turns[1:], strict=True))
                rows.append(
                    [*case, f"{then * 1e3:.1f} ms", f"{now * 1e3:.1f} ms", f"{then / now:.2f}×"]
                )
    print_table("16M elements, one thread", ["dtype", "target", RELEASE, "now", "speed"], rows)
    print_table("The first call on a machine, on 8 elements", [RELEASE, "now"], [first])


def counting():
    def measured(x, target, counts_from):
        with mock.patch.object(launch, "_WORTH_COUNTING", counts_from):
            measure(x, target)

    rows = []
    for dtype, target in [*product([torch.bfloat16], ("e4m3", "mxfp8")), (torch.float16, "e4m3")]:
        x = sample(LARGE, dtype)
        ways = {n: partial(measured, x, target, n) for n in (0, math.inf)}
        counted, plain = minima(ways, 10).values()
        times = f"{counted * 1e3:.1f} ms", f"{plain * 1e3:.1f} ms", f"{plain / counted:.2f}×"
        rows.append([*label(dtype, target), *times])
    header = ["dtype", "target", "counting codes", "the general kernel", "speed"]
    print_table("16M elements of 16 bits, one thread", header, rows)


def on_threads(count, function):
    torch.set_num_threads(count)
    function()
    torch.set_num_threads(1)


def columns_and_threads():
    torch.set_num_threads(1)
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        x = sample(LARGE, dtype)
        calls = {axis: partial(measure, x, "mxfp8", axis=axis) for axis in (0, 1)}
        took = medians(calls, 11, time.process_time)
        rows.append([label(dtype, None)[0], f"{took[0] / took[1]:.2f}×"])
        for target in ("e4m3", "mxfp8"):
            call = partial(measure, x, target)
            took = medians({n: partial(on_threads, n, call) for n in (1, 2)}, 11)
            rows[-1].append(f"{took[1] / took[2]:.2f}×")
    header = ["dtype", "time down columns against rows", "speed on two threads, e4m3", "mxfp8"]
    print_table("16M elements", header, rows)


def on_cpu():
    torch.set_num_threads(1)
    rows = []
    for dtype, target in CASES:
        x = sample(LARGE, dtype)
        eager, compiled = peers(x, target)
        calls = {
            "sum": x.sum,
            "ours": partial(measure, x, target),
            "compiled": partial(compiled, x),
        }
        took = medians(calls, clock=time.process_time)
        took |= medians({"eager": partial(eager, x)}, rounds=1, clock=time.process_time)
        ours = took["ours"]
        ratios = f"{ours / took['sum']:.1f}×", f"{took['eager'] / ours:.0f}×"
        rows.append([*label(dtype, target), f"{ours * 1e3:.1f} ms", *ratios])
        rows[-1].append(f"{took['compiled'] / ours:.1f}×")
    header = ["dtype", "target", "time", "time against sum", "speed against eager"]
    print_table("16M elements, one thread", [*header, "speed against compile"], rows)

    rows = []
    for dtype, target in [*CASES, *product([torch.bfloat16], OTHERS)]:
        row = [against_sum(sample(size, dtype), target) for size in (1 << 12, 1 << 18, LARGE)]
        torch.set_num_threads(2)
        rows.append([*label(dtype, target), *row, against_sum(sample(LARGE, dtype), target)])
        torch.set_num_threads(1)
    header = ["dtype", "target", "4k", "256k", "16M", "16M, two threads"]
    print_table("Time, and time against sum", header, rows)

    if platform.libc_ver()[0] == "glibc":
        tensors = [sample(size, torch.bfloat16) for size in (LARGE // 4, LARGE * 4)]
        targets = ["e4m3", "mxfp8", MX(axis=0), NVFP4(square=True)]
        rows = [[label(None, t)[1], *(extra_mebibytes(x, t) for x in tensors)] for t in targets]
        print_table("Extra memory in MiB", ["target", "4M elements", "64M elements"], rows)


def device_seconds(functions, inputs):
    """Time replays of a graph, which leaves out the host. The inputs together exceed the cache."""
    graphs = {name: torch.cuda.CUDAGraph() for name in functions}
    for name, function in functions.items():
        function(inputs[0])
        with torch.cuda.graph(graphs[name]):
            for _, x in zip(range(24), cycle(inputs)):
                function(x)
    replays = {n: lambda g=g: (g.replay(), torch.cuda.synchronize()) for n, g in graphs.items()}
    return {name: seconds / 24 for name, seconds in medians(replays).items()}


def queued(x, target):
    return scan(x, plan(x, target and resolve(target)))


def on_gpu():
    rows = []
    for dtype, target in CASES:
        inputs = [sample(LARGE, dtype, "cuda") for _ in range(6)]
        eager, compiled = peers(inputs[0], target)
        functions = {"sum": torch.sum, "ours": partial(queued, target=target)}
        took = device_seconds(functions | {"eager": eager, "compiled": compiled}, inputs)
        ours = took["ours"]
        ratios = (ours / took["sum"], took["eager"] / ours, took["compiled"] / ours)
        rows.append([*label(dtype, target), f"{ours * 1e6:.0f} µs", *(f"{r:.1f}×" for r in ratios)])
    header = ["dtype", "target", "time", "time against sum", "speed against eager"]
    title = f"16M elements on one {torch.cuda.get_device_name()}, device time"
    print_table(title, [*header, "speed against compile"], rows)

    rows = []
    for dtype, target in [*CASES, *product([torch.bfloat16], OTHERS)]:
        functions = {"sum": torch.sum, "ours": partial(queued, target=target)}
        rows.append(list(label(dtype, target)))
        for size in (1 << 12, 1 << 18, LARGE, LARGE * 16):
            took = device_seconds(functions, [sample(size, dtype, "cuda") for _ in range(6)])
            rows[-1].append(f"{took['ours'] * 1e6:.0f} µs, {took['ours'] / took['sum']:.1f}×")
        x = sample(LARGE, dtype, "cuda")
        took = medians({"ours": partial(measure, x, target), "sum": lambda x=x: x.sum().item()}, 51)
        rows[-1].append(f"{took['ours'] * 1e6:.0f} µs, {took['ours'] / took['sum']:.1f}×")
    header = ["dtype", "target", "4k", "256k", "16M", "256M", "16M, with host and wait"]
    print_table("Device time, and time against sum", header, rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    if torch.cuda.is_available() and not {"--cpu", "--release"} & set(sys.argv):
        on_gpu()
    else:
        if "--release" not in sys.argv:
            on_cpu()
        columns_and_threads()
        counting()
        against_release()
