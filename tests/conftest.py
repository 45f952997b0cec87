import os
from pathlib import Path

import pytest
import stand_in

# Autograd counts devices at its first pass, so this cannot wait for a test that wants one.
stand_in.load()


@pytest.fixture(autouse=True)
def _leave_no_stand_in():
    yield
    stand_in.switch_off()


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are too large, or not ours, to ship with the project."""
    beside_the_checkout = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TRUETALLY_TEST_DATA", beside_the_checkout))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; TRUETALLY_TEST_DATA names their folder")
    return folder
