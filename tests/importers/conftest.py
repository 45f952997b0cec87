import pytest

import truetally as tt


@pytest.fixture
def read(tmp_path):
    """Read a log that has these lines."""

    def read(*lines, name="log", **options):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tt.read(tmp_path / name, **options)

    return read
