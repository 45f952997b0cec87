import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are too large, or not ours, to ship with the project."""
    beside_the_checkout = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TRUETALLY_TEST_DATA", beside_the_checkout))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; TRUETALLY_TEST_DATA names their folder")
    return folder
