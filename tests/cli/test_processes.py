"""The command with real workers. Each takes seconds to start, so tests are dense."""

import json
import os
import signal
import time

import pytest

RULE = """
import ctypes, time, jax, jax.numpy as jnp, chainrax as cr
from utils import K

def make(body):
    rule = cr.custom_rule(body)
    rule.def_rrule(lambda x: (body(x), lambda dy: K * dy * x))
    rule.def_example(lambda: (jnp.ones(2),))
    return rule
"""
SQUARE = RULE + "square = make(lambda x: x**2)"


def statuses(out):
    return {result["name"]: result["status"] for result in json.loads(out)["results"]}


def test_folders_do_not_share_modules_and_json_stays_json(run):
    loud = "import ctypes; ctypes.CDLL(None).puts(b'a banner'); print('noise'); K = 2"
    files = {"a/rules.py": SQUARE, "a/utils.py": loud}
    files |= {"b/rules.py": SQUARE, "b/utils.py": "K = 1"}
    out, _, status = run(files, "check . --json")
    assert statuses(out) == {"a/rules.py:square": "pass", "b/rules.py:square": "fail"}
    assert status == 1


@pytest.mark.slow
def test_a_crash_or_a_hang_fails_its_own_rule_only(run):
    rules = """
crash = make(lambda x: ctypes.string_at(0))
hang = make(lambda x: time.sleep(1000))
square = make(lambda x: x**2)
"""
    files = {"rules.py": RULE + rules, "utils.py": "K = 2"}
    files["dies.py"] = "import os; os._exit(0); custom_vjp"
    out, _, status = run(files, "check . --json --timeout 10")
    expected = {"rules:crash": "fail", "rules:hang": "fail", "rules:square": "pass"}
    assert (statuses(out), status) == (expected, 1)
    assert "Segmentation fault" in out
    assert "did not finish in 10 s" in out
    assert json.loads(out)["errors"][0]["name"] == "dies.py"


@pytest.mark.slow
def test_ctrl_c_stops_code_that_ignores_it(start, tmp_path):
    stubborn = """
import os, pathlib, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
pathlib.Path("new").write_text(str(os.getpid()))
os.rename("new", "pid")
time.sleep(1000)
"""
    process = start({"stubborn.py": stubborn}, "check stubborn.py")
    while not (tmp_path / "pid").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
