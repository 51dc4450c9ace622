import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from chainrax.cli import main

RULES = """
import jax, jax.numpy as jnp, chainrax as cr
from chainrax.regularizers import l2
print("noise from the module")

good = cr.scalar_rule(lambda y, x: y)(jnp.exp)
good.def_example(lambda: (jnp.ones(2),))

bad = cr.custom_rule(lambda x: x**2)
bad.def_rrule(lambda x: (x**2, lambda dy: dy * x))
bad.def_example(lambda: (jnp.ones(2),))

@cr.custom_rule
def crashing(x):
    raise ValueError("[/bold] \\x1b[31m :smile:")
crashing.def_example(lambda: (1.0,))

@jax.custom_vjp
def stock(x, y):
    return y * jnp.log(x)
stock.defvjp(
    lambda x, y: (stock(x, y), (x, y)),
    lambda r, g: (g * r[1] / r[0], g * jnp.log(r[0])),
)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pack").mkdir()
    for name, text in {
        "my_rules.py": RULES,
        "pack/__init__.py": "",
        "pack/inner.py": RULES,
        "broken.py": "import no_such_module",
        "empty.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "x.npy", np.array([1, 2], ">f8"))
    np.savez(tmp_path / "both.npz", y=np.float32(3), x=np.float32(2))
    np.save(tmp_path / "pickle.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "folder.png").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    jax.config.update("jax_enable_x64", False)
    for name in ("my_rules", "pack", "pack.inner", "empty"):
        sys.modules.pop(name, None)


def test_the_librarys_own_rules_pass(capsys):
    assert main(["check"]) == 0
    out = capsys.readouterr().out
    assert all(name in out for name in ("interp:sample", "regularizers:l2", "max_pool"))


def test_a_crash_stops_nothing_and_is_printed_as_text(capsys):
    assert main(["check", "my_rules.py"]) == 1
    out = capsys.readouterr().out
    assert r"[/bold] \x1b[31m :smile:" in out
    assert "it has no example" in out
    assert "only a custom_rule can have examples. Give it inputs with --arg" in out
    assert "2 pass, 2 fail, 1 unchecked (--seed 0)" in out


def test_json(capsys):
    assert main(["check", "pack", "-k", "bad", "--json", "--seed", "4"]) == 1
    content = json.loads(capsys.readouterr().out)
    (result,) = content["results"]
    assert (content["seed"], result["name"]) == (4, "pack.inner:bad")
    assert result["findings"][0]["path"] == "args[0]"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("my_rules -k good", 0),
        ("my_rules.py:stock", 3),
        ("my_rules:stock --arg f32[3,4]:1..2 --arg f32[3,4]", 0),
        ("my_rules:stock --arg x.npy --arg f64[2]", 0),
        ("pack.inner:stock --arg both.npz", 0),
        ("my_rules:stock --arg both.npz:x --arg 2.0", 0),
        ("my_rules:stock --arg=-1.0 --arg 2.0", 3),
        (". -k good", 3),
    ],
)
def test_exit_statuses(arguments, status):
    assert main(["check", *arguments.split()]) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "no such file"),
        ("broken.py", "No module named 'no_such_module'"),
        ("empty.py", "nothing to check"),
        ("my_rules:absent", "has no function 'absent'"),
        ("my_rules:good --arg f32[3", "is no shape"),
        ("my_rules:good --arg f33[3]", "is no shape"),
        ("my_rules:good --arg pickle.npy", "pickles are never loaded"),
        ("my_rules:good --arg both.npz:z", "has no array 'z'"),
        ("my_rules:stock --arg f32[3]", "do not fit"),
        ("--plot my_rules.py", "--plot needs"),
        ("my_rules:good --plot folder.png", "cannot write folder.png"),
        ("--seed=-1", "must not be negative"),
        ("--arg 1.0", "needs a target"),
        ("my_rules:good --arg O[3]", "holds no numbers"),
        ("my_rules:good --arg text.npy", "other than JAX's numbers"),
        ("./x.npy", "not a Python file"),
    ],
)
def test_bad_usage_gets_one_line(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    (line,) = (x for x in capsys.readouterr().err.splitlines() if "noise" not in x)
    assert message in line


def test_plot(tmp_path, capsys):
    assert main(["check", "my_rules:bad", "--plot", "errors.png"]) == 1
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert "Wrote errors.png" in capsys.readouterr().err


def test_plot_without_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["check", "my_rules:bad", "--plot"]) == 2
    assert "Install chainrax[plot]" in capsys.readouterr().err


def test_a_file_whose_name_cannot_be_imported(tmp_path):
    (tmp_path / "my rules (1).py").write_text(RULES)
    assert main(["check", "my rules (1).py:good"]) == 0


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_info():
    assert "sampler back end on CPUs" in python("-m", "chainrax", "info").stdout


def test_the_pytest_plugin_collects_examples():
    assert (
        "2 failed, 1 passed"
        in python("-m", "pytest", "--chainrax", "--ignore", "pack").stdout
    )


def test_importing_loads_no_framework():
    code = (
        "import sys, chainrax as cr; cr.custom_rule, cr.test_rrule; print(*sys.modules)"
    )
    loaded = set(python("-c", code).stdout.split())
    assert "chainrax.rules" in loaded
    assert not loaded & {"flax", "optax", "chainrax.cli"}
