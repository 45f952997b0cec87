import fcntl
import io
import math
import os
import pty
import struct
import subprocess
import sys
import termios

import truetally as tt
from truetally.sinks import Console

PROGRAM = """
import truetally as tt
with tt.Tally(sinks=[tt.sinks.Console(total=20)]) as tally:
    for step in (10, 20):
        tally.mean("loss", 25 / step)
        tally.flush(step)
"""


def printed(record, **options):
    stream = io.StringIO()
    tally = tt.Tally(sinks=[Console(stream=stream, **options)], clock=lambda: 0.0)
    record(tally)
    return stream.getvalue().splitlines()


def test_lines_are_aligned_and_show_what_went_wrong():
    def record(tally):
        for step, (loss, weight) in {5: (10.5, 1), 50: (1.0, 0), 500: (math.nan, 1)}.items():
            tally.mean("loss", loss, weight)
            tally.rate("tokens", 2 * step)
            tally.flush(step)

    assert printed(record, total=500) == [
        "step   5 | loss   10.50 | tokens      10 | tokens/per_s     n/a",
        "step  50 | loss     n/a | tokens     100 | tokens/per_s     n/a",
        "step 500 | loss     nan | loss/nonfinite       1 | tokens   1,000 | tokens/per_s     n/a",
    ]


def test_keys_pick_and_order_the_columns():
    def record(tally):
        tally.loss("loss", 2.0, 3)
        tally.flush(1)

    lines = printed(record, total=1, keys=["loss/weight", "absent", "loss"])
    assert lines == ["step 1 | loss/weight       3 | loss   2.000"]


def test_a_key_cannot_steer_the_terminal():
    def record(tally):
        tally.sum("\x1b[2J\nx", 1)
        tally.flush(1)

    assert printed(record, total=1) == [r"step 1 | \x1b[2J\nx       1"]


def test_a_pipe_gets_plain_lines():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    assert done.stdout == b"step 10 | loss   2.500\nstep 20 | loss   1.250\n" and not done.stderr


def test_a_terminal_gets_a_progress_bar_too():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, "-c", PROGRAM], stdout=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "step 20 | loss   1.250" in screen and "10/20" in screen
