import contextlib
import json
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest

import chainrax as cr
from chainrax.cli import _check, _process, main
from chainrax.cli._targets import rule_files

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

def half_square(x):
    return x**2 / 2

@jax.custom_vjp
def stock(x, y):
    return y * jnp.log(x)
stock.defvjp(
    lambda x, y: (stock(x, y), (x, y)),
    lambda r, g: (g * r[1] / r[0], g * jnp.log(r[0])),
)
"""


def in_this_process(job):
    messages = []
    with contextlib.redirect_stdout(sys.stderr):
        _check.run(job, messages.append)
    return messages


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pack").mkdir()
    for name, text in {
        "my_rules.py": RULES,
        "pack/__init__.py": "",
        "pack/inner.py": RULES,
        "broken.py": "import no_such_module\nf = no_such_module.custom_vjp(abs)",
        "empty.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "x.npy", np.array([1, 2], ">f8"))
    np.save(tmp_path / "half.npy", np.ones(2, jax.numpy.bfloat16))
    np.savez(tmp_path / "both.npz", y=np.float32(3), x=np.float32(2))
    np.savez(tmp_path / "run.npz", x=np.ones(2, "f4"), title="run 1")
    np.save(tmp_path / "pickle.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "folder.png").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # A process would take seconds to start. test_processes.py has the real ones.
    monkeypatch.setattr(_process, "_messages", in_this_process)
    yield
    jax.config.update("jax_enable_x64", False)
    for name in ("my_rules", "pack", "pack.inner", "empty", "api", "saved"):
        sys.modules.pop(name, None)


@pytest.mark.slow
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
        ("my_rules:good --arg -1e-3", 0),
        ("my_rules:good --arg run.npz:x", 0),
        ("my_rules:bad --rtol 2", 0),
        ("my_rules:bad --reference half_square", 0),
        ("my_rules:good --reference pack/inner.py:half_square", 1),
        ("my_rules:good --arg half.npy", 0),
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
        ("my_rules:good --reference absent:f", "--reference absent:f: cannot import"),
        ("my_rules:good --reference stock", "must take the function's arguments"),
        ("my_rules:good --arg u8[6]:250..300", "Its range is 0..255"),
        ("my_rules:good --arg f16[6]:0..1e5", "float16 cannot hold"),
        ("my_rules:good --arg O[3]", "holds no numbers"),
        ("my_rules:good --arg text.npy", "other than JAX's numbers"),
        ("./x.npy", "not a Python file"),
        ("my_rules:god", "Did you mean 'good'?"),
        ("my_rules:good --arg run.npz", "Take one array with run.npz:NAME"),
        ("my_rules:good --arg [1.0,[2.0]]", "as long as each other"),
        ("my_rules:good --timeout=-1", "from 0 up"),
    ],
)
def test_bad_usage_gets_one_line(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    (line,) = (x for x in capsys.readouterr().err.splitlines() if "noise" not in x)
    assert message in line


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("f32[3 4]", "f32[3,4]"),
        ("float32(3x4)", "f32[3,4]"),
        ("F64[3]:0-1", "f64[3]:0..1"),
        ("f23[3]", "f32[3]"),
        ("(3,4)", "f32[3,4]"),
        ("[1,2]", "[1.0,2.0]"),
        ("[1.0 2.0]", "[1.0,2.0]"),
        ("3", "3.0"),
        ("true", "True"),
        ("same", """'"same"'"""),
    ],
)
def test_a_mistyped_argument_gets_its_spelling(typed, meant, capsys):
    assert main(["check", "my_rules:good", "--arg", typed]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_a_folder_search_imports_only_what_can_define_a_rule(tmp_path):
    factory = """
from jax import custom_jvp as rule
def make():
    @rule
    def f(x): ...
    return f
def train():
    f = rule(abs)
    return f(1.0)
"""
    wanted = {
        "aliased.py": "from jax import custom_vjp as vjp\nf = vjp(abs)",
        "made.py": "from factory import make\nf = make()",
        "method.py": "class A:\n @cr.custom_rule\n def f(self): ...",
        "typo.py": "@jax.custom_jvp\ndef f(:",
    }
    others = {
        "factory.py": factory,
        "train.py": "# uses a custom_vjp\nfrom factory import train\nstate = train()",
        "demo.py": "if __name__ == '__main__':\n f = jax.custom_jvp(abs)",
        "test_a.py": RULES,
        "tests/helpers.py": RULES,
        "env/pyvenv.cfg": "",
        "env/rules.py": RULES,
    }
    for name, text in (wanted | others).items():
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert [path.name for path in rule_files(tmp_path / "code")] == list(wanted)


def test_import_errors_are_listed_apart(capsys):
    assert main(["check", ".", "-k", "stock", "--json"]) == 3
    content = json.loads(capsys.readouterr().out)
    names = [result["name"] for result in content["results"]]
    assert names == ["my_rules:stock", "pack.inner:stock"]
    assert [error["name"] for error in content["errors"]] == ["broken.py"]


def test_re_exported_rules_are_found(tmp_path, capsys):
    (tmp_path / "api.py").write_text(
        "from my_rules import stock\nfrom jax.nn import relu"
    )
    assert main(["check", "jax.nn", "api", "--json"]) == 3
    names = {x["name"] for x in json.loads(capsys.readouterr().out)["results"]}
    assert {"jax.nn:relu", "jax.nn:relu6", "api:stock"} <= names
    assert "api:relu" not in names


def test_a_failure_of_an_audit_is_repeated_from_its_file(tmp_path, capsys):
    (tmp_path / "saved.py").write_text("""
import jax, jax.numpy as jnp, chainrax as cr
from chainrax.layers import Dense
@cr.custom_rule
def penalty(layer, extra, *, power):
    return jnp.sum(layer.weight**power) + extra["half"].astype("float32")
@penalty.def_rrule
def _(layer, extra, *, power):
    half = lambda dy: cr.Tangent(half=dy.astype("bfloat16"))
    pull = lambda dy: (cr.Tangent(weight=dy * layer.weight), half(dy))
    return penalty(layer, extra, power=power), pull
layer = Dense.init(2, 1, jnp.tanh, key=jax.random.key(0))
extra = {"half": jnp.bfloat16(1), "key": jax.random.key(1), "name": "a"}
""")
    sys.path.insert(0, str(tmp_path))
    import saved

    call = saved.penalty, saved.layer, saved.extra
    (report,) = cr.audit(*call, kwargs={"power": 2}, seed=3).reports
    assert main(shlex.split(report.save("inputs.npz"))[1:]) == 1
    assert str(report.findings[0]) in capsys.readouterr().out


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


@pytest.mark.parametrize(
    ("error", "words"),
    [("MemoryError()", "not enough memory"), ("SkipTest('no GPU')", "skips: no GPU")],
)
def test_an_example_that_cannot_be_made_is_no_fault(error, words, tmp_path, capsys):
    example = (
        f"from unittest import SkipTest\n@good.def_example\ndef _(): raise {error}"
    )
    (tmp_path / "my_rules.py").write_text(RULES + example)
    assert main(["check", "my_rules.py:good"]) == 3
    assert words in " ".join(capsys.readouterr().out.split())


EXAMPLES_IN_A_TEST = """
import jax, pytest, my_rules
from my_rules import good

@pytest.fixture(autouse=True)
def doubles():
    with jax.enable_x64(True):
        yield

@pytest.fixture(params=[100.0, 101.0])
def large(request):
    return jax.numpy.array(request.param)

good.def_example(lambda large: (large,))
good.def_example(lambda: pytest.skip("needs a GPU"))

@pytest.mark.xfail(strict=True)
@my_rules.bad.def_example
def known_to_be_wrong():
    return (3.0,)

def test_ordinary():
    assert good(0.0) == 1
"""


def test_the_pytest_plugin_makes_an_ordinary_test_of_each_example(tmp_path):
    (tmp_path / "test_examples.py").write_text(EXAMPLES_IN_A_TEST)
    out = python("-m", "pytest", "--chainrax", "--ignore", "pack").stdout
    assert "2 failed, 4 passed, 1 skipped, 1 xfailed" in out


def test_importing_loads_no_framework():
    code = (
        "import sys, chainrax as cr; cr.custom_rule, cr.test_rrule; print(*sys.modules)"
    )
    loaded = set(python("-c", code).stdout.split())
    assert "chainrax.rules" in loaded
    assert not loaded & {"flax", "optax", "chainrax.cli"}
