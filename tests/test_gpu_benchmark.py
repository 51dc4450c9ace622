import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu, harness


@pytest.mark.slow
def test_the_command_runs_on_a_cpu(tmp_path):
    options = ["--device", "cpu", "--small", "--repeats", "1", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["summary"]["wrong or failed"] == "none"
    assert "JAX" in report["about"]
    assert min(len(report["verdicts"]), len(report["errors against float64"])) >= 3
    assert len(report["random samplings against float64"]) == 2
    assert len({row["case"] for row in report["rows"]}) == 5
    contenders = {row["contender"] for row in report["rows"]}
    assert contenders >= {"xla", "native", "SciPy", "memory floor"}
    last_lines = done.stdout.splitlines()[-len(report["summary"]) :]
    assert last_lines == [": ".join(pair) for pair in report["summary"].items()]


def test_the_better_peer_is_the_one_compared():
    table = {
        "a, bilinear": {"native": 1, "PyTorch": 8, "cuDNN, channels last": 2},
        "b, bicubic": {"native": 1, "PyTorch": 8, "memory floor": 0.1},
        "c, bicubic": {"xla": 1},
    }
    times = [
        {"case": case, "contender": name, "ms": ms}
        for case, row in table.items()
        for name, ms in row.items()
    ]
    assert gpu.ratios(times) == {
        "time of native over that of the better of PyTorch and cuDNN": (
            "geometric mean 0.25, most 0.50, on 2 rows"
        )
    }


def test_a_wrong_contender_is_not_timed():
    errors, wrong = [], harness.Contender(lambda: np.array([0.0, 2.0]))
    assert gpu.confirmed(lambda: wrong, np.array([2.0])) is wrong
    assert gpu.attempt(errors, "a", gpu.confirmed, lambda: wrong, np.array([1.0])) == []
    assert "off by 1" in errors[0]["error"]


def test_a_loss_of_precision_is_reported(monkeypatch, standard_promotion):
    assert gpu.agreement("custom_rule")["result"] == "right"
    monkeypatch.setitem(gpu.OPERATIONS, "lossy", lambda x: (x + 3e4) - (3e4 - 0 * x))
    assert gpu.agreement("lossy")["result"] == "WRONG"
