import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu


@pytest.mark.slow
def test_the_command_runs_on_a_cpu(tmp_path):
    options = ["--device", "cpu", "--small", "--repeats", "1", "--out", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *options],
        cwd=Path(__file__).parents[1],
        check=True,
    )
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["summary"]["wrong or failed"] == "none"
    assert "JAX" in report["about"]
    assert min(len(report["verdicts"]), len(report["errors against float64"])) >= 3
    assert len({row["case"] for row in report["rows"]}) == 5


def test_a_loss_of_precision_is_reported(monkeypatch, standard_promotion):
    assert gpu.agreement("custom_rule")["result"] == "right"
    monkeypatch.setitem(gpu.OPERATIONS, "lossy", lambda x: (x + 3e4) - (3e4 - 0 * x))
    assert gpu.agreement("lossy")["result"] == "WRONG"
