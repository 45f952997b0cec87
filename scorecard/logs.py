"""What is done to every library's log file: tearing it, and reading it strictly."""

import json
import os


def tear(path):
    """Cut into the file's last record, as a crash in the middle of a write does."""
    os.truncate(path, path.stat().st_size - 20)


def is_strict_json(text):
    """Python's parser takes a bare `NaN` or `Infinity`, which JSON does not have."""
    bare = []
    json.loads(text, parse_constant=bare.append)
    return not bare
