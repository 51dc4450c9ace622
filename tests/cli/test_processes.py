"""The command with real workers. Each takes seconds to start, so tests are dense."""

import json
import os
import shlex
import signal
import subprocess
import sys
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
PROGRAM = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import chainrax.regularizers, equinox as eqx, jax, jax.numpy as jnp

@eqx.filter_custom_jvp
def cube(x):
    return x**3
cube.def_jvp(lambda x, dx: (x[0] ** 3, 2 * x[0] ** 2 * dx[0]))

@jax.custom_jvp
def rounded(x):
    return jnp.round(x)
rounded.defjvps(lambda dx, y, x: dx)

if __name__ == "__main__":
    loss = lambda x: cube(x).sum() + rounded(x).sum()
    print("ran with", sys.argv[1:], jax.jit(jax.grad(loss))(jnp.ones(2)).dtype)
    os.chdir("/")
"""


@pytest.fixture
def start(tmp_path):
    def start(files, words):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-m", "chainrax", *shlex.split(words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, text=True, **pipes)

    return start


@pytest.fixture
def run(start):
    def run(files, words):
        process = start(files, words)
        return *process.communicate(timeout=300), process.returncode

    return run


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
    out, _, status = run(files, "check . --json --timeout 15")
    expected = {"rules:crash": "fail", "rules:hang": "fail", "rules:square": "pass"}
    assert (statuses(out), status) == (expected, 1)
    assert "Segmentation fault" in out
    assert "did not finish in 15 s" in out
    assert json.loads(out)["errors"][0]["name"] == "dies.py"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "audit"])
def test_ctrl_c_stops_code_that_ignores_it(start, tmp_path, command):
    stubborn = """
import os, pathlib, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
pathlib.Path("new").write_text(str(os.getpid()))
os.rename("new", "pid")
time.sleep(1000)
"""
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start({"stubborn.py": stubborn}, f"{command} stubborn.py")
    signal.signal(signal.SIGINT, before)
    while not (tmp_path / "pid").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_script_is_audited_and_its_failure_repeated(run):
    words = "audit --json --ignore rounded --save out train.py --json -k 3"
    out, err, status = run({"train.py": PROGRAM}, words)
    assert (statuses(out), status) == ({"cube": "fail"}, 1)
    assert "ran with ['--json', '-k', '3'] float64" in err
    (result,) = json.loads(out)["results"]
    assert result["location"].endswith("train.py:6")
    out, _, status = run(
        {}, result["notes"][-1].partition(": chainrax ")[2] + " --json"
    )
    assert json.loads(out)["results"][0]["findings"] == result["findings"]


@pytest.mark.slow
def test_a_test_suite_is_audited_and_its_own_failure_is_no_pass(run):
    tests = """
import jax
def test_relu():
    assert jax.grad(jax.nn.relu)(2.0) == 1
def test_other():
    assert False
"""
    out, _, status = run({"tests/test_a.py": tests}, "audit -m pytest -q tests/")
    assert "1 failed, 1 passed" in out
    assert "pytest: it exited with status 1." in out
    assert "1 pass, 1 error" in out
    assert status == 3


@pytest.mark.slow
def test_a_crash_in_an_audit_leaves_the_later_rules_unchecked(run):
    program = """
import ctypes, jax
@jax.custom_vjp
def crash(x): return x
crash.defvjp(lambda x: (x, None), lambda _, dy: ctypes.string_at(0))
jax.nn.relu(crash(1.0))
"""
    out, _, status = run({"a.py": program}, "audit --json a.py")
    assert (statuses(out), status) == ({"crash": "fail", "relu": "unchecked"}, 1)


@pytest.mark.slow
def test_an_audited_program_finishes_what_it_does_at_exit(run, tmp_path):
    program = """
import atexit, pathlib, time
atexit.register(lambda: (time.sleep(6), pathlib.Path("saved").touch()))
"""
    run({"a.py": program}, "audit a.py")
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "needs a program"),
        ("absent.py", "no such file"),
        ("-m absent", "no module named 'absent'"),
        ("idle.py", "the program called no rule"),
        ("raises.py", "it raised ZeroDivisionError"),
    ],
)
def test_an_audit_with_nothing_to_check(run, words, message):
    _, err, status = run({"idle.py": "", "raises.py": "1 / 0"}, f"audit {words}")
    assert message in err
    assert status == 2
