from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_modules_have_no_import_cycle():
    """Imports inside functions count. Those under `TYPE_CHECKING` do not."""
    graph = grimp.build_graph("tune_harness", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tune_harness.engine.tuner_adapter" in imports["tune_harness.engine.trainable"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"Import cycle: {' -> '.join(reversed(error.args[1]))}")
