"""`chainrax audit` accounts for every process, and the program cannot tell."""

import json
import os
import signal
import time

import numpy as np
import pytest

slow = pytest.mark.slow
PROGRAM = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import equinox as eqx, chainrax.regularizers, jax, jax.numpy as jnp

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
WRONG = """
import jax
halved = jax.custom_jvp(lambda x: x * x)
halved.defjvps(lambda dx, y, x: x * dx)
def work(*_):
    return float(halved(3.0))
"""


def statuses(out, key="results"):
    return {result["name"]: result["status"] for result in json.loads(out)[key]}


def test_a_script_is_audited_and_its_failure_repeated(run, tmp_path):
    config = '[tool.chainrax]\nseed = 4\nignore = {rounded = "straight-through"}'
    np.savez(tmp_path / "cube.npz", mine=np.arange(3))
    words = "audit --json --seed 0 --save . train.py --json -k 3"
    out, err, status = run({"train.py": PROGRAM, "pyproject.toml": config}, words)
    assert (statuses(out), status) == ({"cube": "fail"}, 1)
    assert statuses(out, "gradients") == {"gradient of <lambda>": "fail"}
    assert "ran with ['--json', '-k', '3'] float64" in err
    assert "Checking cube (1 of 2)" in err
    assert "rounded (straight-through)" in out
    assert list(np.load(tmp_path / "cube.npz")) == ["mine"]
    (result,) = json.loads(out)["results"]
    assert result["location"].endswith("train.py:6")
    again = result["notes"][-1].partition(": chainrax ")[2]
    out, _, status = run({}, f"{again} --json")
    assert json.loads(out)["results"][0]["findings"] == result["findings"]


@slow
@pytest.mark.parametrize(("reference", "status"), [("same", 0), ("doubled", 1)])
def test_a_reference_in_the_script(run, reference, status):
    program = PROGRAM + "same, doubled = lambda x: x, lambda x: 2 * x\n"
    words = f"audit --ignore cube --reference rounded=train:{reference} train.py"
    out, _, found = run({"train.py": program}, words)
    assert (out.count("ran with"), found) == (1, status)


ELSEWHERE = {
    "a late thread": "import threading; threading.Timer(0.5, work).start()",
    "an exit handler": "import atexit; atexit.register(work)",
    "a spawned worker": "p = mp.get_context('spawn').Process(target=work); p.start()",
    "a forked worker": "p = mp.get_context('fork').Process(target=work); p.start()",
    "a subprocess": "sp.run([sys.executable, '-c', 'import a; a.work()'])",
}


@slow
@pytest.mark.parametrize("place", ELSEWHERE)
def test_a_rule_that_runs_elsewhere_is_checked(run, place):
    start = "import multiprocessing as mp, subprocess as sp, sys\n"
    program = f"{start}{WRONG}if __name__ == '__main__': {ELSEWHERE[place]}"
    out, err, status = run({"a.py": program}, "audit --json a.py")
    assert (statuses(out), status) == ({"halved": "fail"}, 1), err


@slow
def test_a_rule_in_a_worker_that_is_killed_is_unchecked(run):
    program = f"""{WRONG}
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(work, [0])
"""
    out, _, status = run({"a.py": program}, "audit a.py")
    assert "closed and joined" in out
    assert status == 3


@slow
def test_a_test_suite_is_audited_in_its_workers_and_its_failure_is_no_pass(run):
    tests = """
import jax
def test_relu():
    assert jax.grad(jax.nn.relu)(2.0) == 1
def test_other():
    assert False
"""
    out, _, status = run({"tests/test_a.py": tests}, "audit -m pytest -q -n 1 tests/")
    assert "1 failed, 1 passed" in out
    assert "pytest: it exited with status 1." in out
    assert "1 pass, 1 error; gradients: 1 pass" in out
    assert status == 3


@slow
def test_a_crash_in_a_check_loses_no_file_and_leaves_later_rules_unchecked(
    run, tmp_path
):
    program = """
import ctypes, jax
@jax.custom_vjp
def crash(x): return x
crash.defvjp(lambda x: (x, None), lambda _, dy: ctypes.string_at(0))
jax.nn.relu(crash(1.0))
log = open("log", "w")
log.write("never closed")
"""
    out, _, status = run({"a.py": program}, "audit --json a.py")
    assert (statuses(out), status) == ({"crash": "fail", "relu": "unchecked"}, 1)
    assert (tmp_path / "log").read_text() == "never closed"


@slow
def test_a_rule_whose_check_takes_too_long_is_unchecked(run):
    program = """
import time, jax
lazy = jax.custom_vjp(lambda x: x)
lazy.defvjp(lambda x: (x, None), lambda _, dy: time.sleep(100))
lazy(1.0)
"""
    out, _, status = run({"a.py": program}, "audit --timeout 2 a.py")
    assert ("did not finish in 2 s" in out, status) == (True, 3)


INTROSPECTION = """
import atexit, pickle, signal, sys, threading
class State: pass
def at_exit():
    print(len(pickle.dumps(State())), sys.modules["__main__"].__name__, "END")
atexit.register(at_exit)
print(sys.argv, sys.orig_argv[1:], sys.path, __file__, __spec__ and __spec__.name)
print(sorted({"jax", "numpy"} & set(sys.modules)), threading.active_count())
print([signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)])
sys.exit(7)
"""


@pytest.mark.parametrize("words", ["a.py -k 1", "-m a -- x", "app"])
def test_the_program_sees_what_it_would_under_python(run, words):
    files = {"a.py": INTROSPECTION, "app/__main__.py": INTROSPECTION}
    expected, _, status = run(files, words, ())
    out, _, audited_status = run(files, f"audit {words}")
    assert expected.endswith("END\n")
    assert out.startswith(expected)
    assert audited_status == status == 7


WAITS = """
import os, pathlib, signal, time
def save(number, _):
    with open("checkpoint", "a") as file:
        print("begun", file=file, flush=True)
        time.sleep(1)
        print("done", file=file)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, save)
pathlib.Path("new").write_text(f"{os.getpid()} {os.getenv('CHAINRAX_AUDIT')}")
os.rename("new", "ready")
time.sleep(100)
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.killpg, pytest.param(os.kill, marks=slow)])
def test_a_signal_reaches_the_program_once(start, tmp_path, number, send):
    process = start({"a.py": WAITS}, "audit a.py")
    until((tmp_path / "ready").exists)
    send(process.pid, number)
    process.communicate(timeout=60)
    assert (tmp_path / "checkpoint").read_text() == "begun\ndone\n"
    assert process.returncode == -number
    assert not os.path.exists((tmp_path / "ready").read_text().split()[1])


def test_a_command_that_is_killed_takes_the_program_with_it(start, tmp_path):
    process = start({"a.py": WAITS}, "audit a.py")
    until((tmp_path / "ready").exists)
    process.kill()
    process.communicate(timeout=60)  # The program holds the pipes as long as it lives.
    assert not os.path.exists((tmp_path / "ready").read_text().split()[1])


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("", "", "needs a program"),
        ("absent.py", "", "no such file"),
        ("-m absent", "", "no module named 'absent'"),
        ("idle.py", "", "the program called no rule"),
        ("raises.py", "", "it raised ZeroDivisionError"),
        ("--reference f idle.py", "", "NAME=MODULE:FUNCTION"),
        ("idle.py", "sede = 1", "has no option 'sede'"),
        ("idle.py", "order = 3", "order is 3"),
        ("idle.py", "ignore.a.b = ''", "a name with dots in quotes"),
        ("idle.py", "seed =", "cannot be read as TOML"),
    ],
)
def test_an_audit_with_nothing_to_check(run, words, config, message):
    files = {"idle.py": "", "raises.py": "1 / 0"}
    files["pyproject.toml"] = f"\ufeff[tool.chainrax]\r\n{config}"
    _, err, status = run(files, f"audit {words}")
    assert message in err
    assert status == 2
