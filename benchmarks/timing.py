"""What the benchmarks share: interleaved timing, and the table that they print."""

import statistics
import time


def medians(contenders, rounds=7, clock=time.perf_counter):
    """Return each function's median seconds. They take turns, so a busy spell hits them alike."""
    seconds = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, function in contenders.items():
            start = clock()
            function()
            if turn:  # the first turn warms caches
                seconds[name].append(clock() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_table(title, header, rows):
    """Print a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(len(str(line[i])) for line in lines) for i in range(len(header))]
    print(f"\n{title}\n")
    for line in lines:
        cells = (str(cell).ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
