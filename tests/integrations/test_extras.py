"""What is imported, and what is said when it cannot be."""

import subprocess
import sys

import pytest


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_the_package_itself_loads_no_trainer():
    loaded = python("import sys, truetally.integrations; print(*sys.modules)").stdout.split()
    assert "truetally.integrations" in loaded
    assert not {"torch", "transformers", "lightning", "torchmetrics"} & set(loaded)


@pytest.mark.parametrize(
    ("absent", "extra"),
    [("accelerate", "transformers"), ("lightning", "lightning"), ("torchmetrics", "torchmetrics")],
)
def test_a_missing_extra_names_its_install_command(absent, extra):
    hidden = f"sys.modules[{absent!r}] = sys.modules['pytorch_lightning'] = None"
    code = f"import sys; {hidden}; import truetally.integrations.{extra}"
    assert f"pip install '.[{extra}]'" in python(code).stderr.splitlines()[-1]
