"""The source's own order: no import circles, and other libraries' private names kept together."""

import graphlib
import re
from pathlib import Path

import grimp

import truetally


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("truetally", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # it raises at a circle
    assert order.index("truetally.states.state") < order.index("truetally.recording.tally")


def test_torchs_private_names_stand_in_two_files():
    source = Path(truetally.__file__).parent
    private = re.compile(
        r"(?<![\w.\"`])torch(\.\w+)*\._(?!_)|\._(get_scale_async|base|sequence_nr)\b"
    )
    users = {path for path in source.rglob("*.py") if private.search(path.read_text())}
    assert users <= {source / "internals.py", source / "distributed" / "c10d.py"}
