"""What the benchmarks share: interleaved timing, earlier releases, and the printed table."""

import importlib
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path


def medians(contenders, rounds=7, clock=time.perf_counter):
    """Return each function's median seconds. They take turns, so a busy spell hits them alike."""
    return {name: statistics.median(s) for name, s in _turns(contenders, rounds, clock).items()}


def minima(contenders, rounds, clock=time.process_time):
    """Return each function's least seconds, which other work on the machine changes least."""
    return {name: min(seconds) for name, seconds in _turns(contenders, rounds, clock).items()}


def release(commit, folder):
    """Import the package as it was at a commit, under a name of its own."""
    name, folder = f"truetally_{commit}", Path(folder)
    if not (folder / name).exists():
        tar = folder / "release.tar"
        archive = ["git", "archive", f"--output={tar}", f"{commit}:src/truetally"]
        subprocess.run(archive, cwd=Path(__file__).parents[1], check=True)
        with tarfile.open(tar) as files:
            files.extractall(folder / name, filter="data")
        for path in (folder / name).rglob("*.py"):
            path.write_bytes(path.read_bytes().replace(b"truetally", name.encode()))
    sys.path.append(str(folder))
    return importlib.import_module(name)


def _turns(contenders, rounds, clock):
    seconds = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, function in contenders.items():
            start = clock()
            function()
            if turn:  # the first turn warms caches
                seconds[name].append(clock() - start)
    return seconds


def print_table(title, header, rows):
    """Print a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(len(str(line[i])) for line in lines) for i in range(len(header))]
    print(f"\n{title}\n")
    for line in lines:
        cells = (str(cell).ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
