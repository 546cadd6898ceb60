import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_chaos_run_preserves_all_invariants():
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults", "4", "--seed", "0", "--exit-timeout", "30"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "4 faults: " in process.stdout
