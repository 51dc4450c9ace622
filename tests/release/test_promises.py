"""Programs written for a release keep working, and what they stored keeps opening."""

import io
import json
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from chainrax import cli, interp, layers
from chainrax._audit import archive
from chainrax.interp import BSpline, NoInterp
from tests.release import record

HERE = Path(__file__).parent
LAST = HERE / list(record.BUILDERS)[-1]
PROMISED = json.loads((LAST / "interface.json").read_text())
# Parameters whose defaults have changed since. The changelog gives each upgrade step.
CHANGED: dict[str, list[str]] = {
    "chainrax.layers.SpatialTransformer": ["extrapolate"],
    "chainrax.interp.Interpolant.scale": ["origin", "spacing", "trainable"],
    "chainrax.interp.interpolate": ["extrapolate"],
    "chainrax.interp.sample": ["extrapolate"],
    "chainrax.interp.splat": ["extrapolate"],
}
pytestmark = pytest.mark.usefixtures("standard_promotion")


def breaks(old, new):
    """The ways in which a call that suited the `old` parameters could fail now."""
    positional = [[p for p in side if ":POSITIONAL" in p] for side in (old, new)]
    problems = [f"{p} is gone or changed" for p in old if p not in new]
    names = [[p.partition(":")[0] for p in side] for side in positional]
    if names[1][: len(names[0])] != names[0]:
        problems.append("the order changed")
    needed = [p for p in new if p not in old and "=" not in p and ":VAR_" not in p]
    return problems + [f"{p} is new, and has no default" for p in needed]


def test_the_comparison_of_signatures_sees_each_kind_of_break():
    old = record.parameters(lambda a, b=1, *, c=2: None)
    assert not breaks(old, record.parameters(lambda a, b=1, d=0, *, e=0, c=2: None))
    for changed in [
        lambda a, b=2, *, c=2: None,
        lambda a, b=1: None,
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ]:
        assert breaks(old, record.parameters(changed))


def test_public_names_and_signatures():
    now = record.interface()
    assert PROMISED["signatures"].keys() - now.keys() == set()
    problems = {
        name: breaks(old.split(" ") if old else [], " ".join(now[name]).split())
        for name, old in PROMISED["signatures"].items()
    }
    changed = {name: [x.partition(":")[0] for x in xs] for name, xs in problems.items()}
    assert {name: found for name, found in changed.items() if found} == CHANGED


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_flags(command):
    assert set(PROMISED["flags"][command].split()) <= set(
        record.flags(*command.split())
    )


@pytest.fixture(scope="module", params=record.BUILDERS)
def release(request):
    """The folder of each release."""
    return HERE / request.param


@pytest.fixture(scope="module")
def template(release):
    """The same models with other parameters."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return record.BUILDERS[release.name](seed=2)


def from_orbax(release, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(release / "orbax", template)


def from_pickle(release, _):
    return pickle.loads((release / "models.pickle").read_bytes())


def from_flax(release, template):
    models = from_pickle(release, template)
    models["networks"]["convolutional"] = flax.serialization.from_bytes(
        template["networks"]["convolutional"], (release / "flax.msgpack").read_bytes()
    )
    return models


LOADERS = {
    "save": lambda release, like: layers.load(release / "saved.msgpack", like=like),
    "orbax": from_orbax,
    "flax": from_flax,
    "pickle": from_pickle,
    "pickled again": lambda *args: pickle.loads(pickle.dumps(from_pickle(*args))),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_stored_models_give_the_same_outputs(kind, release, template):
    models = LOADERS[kind](release, template)
    assert jax.tree.structure(models) == jax.tree.structure(template)
    found = record.outputs(jax.tree.map(np.asarray, models))
    with np.load(release / "outputs.npz") as expected:
        assert found.keys() == set(expected)
        for name, value in expected.items():
            tolerance = 100 * np.finfo("f4").eps + np.finfo(value.dtype).eps
            np.testing.assert_allclose(
                found[name], value, tolerance, tolerance, err_msg=name, strict=True
            )


def test_pickled_functions_and_classes_are_today_s(release):
    stored = pickle.loads((release / "names.pickle").read_bytes())
    now = record.public_objects()
    assert "chainrax.layers.flatten" in stored
    assert [name for name, value in stored.items() if value is not now[name]] == []


def test_new_pickles_name_no_private_module(template):
    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules = set()
    stored = template, record.picklable(record.public_objects())
    Watcher(io.BytesIO(pickle.dumps(stored))).load()
    ours = {name for name in modules if name.startswith("chainrax")}
    assert "chainrax.layers" in ours
    assert {name for name in ours if "._" in name} == set()


def test_pickled_tangents():
    stored = pickle.loads((LAST / "tangents.pickle").read_bytes())
    assert repr(stored) == repr(record.tangents())


def test_a_file_of_the_audit_repeats_its_failure(capsys):
    target = f"{record.__file__}:wrong_square"
    assert cli.main(["check", target, "--json", "--arg", str(LAST / "audit.npz")]) == 1
    (result,) = json.loads(capsys.readouterr().out)["results"]
    (finding,) = result["findings"]
    assert finding["path"] == "args[0]"
    assert finding["expected"] == pytest.approx(2 * finding["actual"])


def test_a_file_of_the_audit_opens_whole():
    with np.load(LAST / "audit.npz") as arrays:
        stored = archive.read(arrays).args
    given = record.audited_arguments()
    assert jax.tree.structure(tuple(stored)) == jax.tree.structure(given)
    for old, new in zip(*map(jax.tree.leaves, (stored, given)), strict=True):
        assert np.all(old == new)
        assert getattr(old, "dtype", None) == getattr(new, "dtype", None)


def default_splines():
    """Splines of the last release as a program builds them that has not been edited."""
    table, points = np.zeros((6, 5, 3), np.float32), np.float32([0, 1, 2, 3, 4, 5])
    specs = [BSpline(3, boundary="free"), BSpline(1), NoInterp()]
    periodic = [BSpline(3, boundary="periodic"), BSpline(1), NoInterp()]
    return {
        "half_even": interp.interpolate(table, specs, points=(points, None, None)),
        "periodic": interp.interpolate(table, periodic),
    }


def test_an_old_file_keeps_its_meaning_in_a_target_with_today_s_defaults():
    stored, like = from_pickle(LAST, None), from_pickle(LAST, None)
    like["splines"] |= default_splines()
    loaded = LOADERS["save"](LAST, like)
    # In an outer half cell, and beyond a period.
    at = np.float32([1.5, 7.5]), np.float32([-0.4, 1]), 0
    for name in default_splines():
        found, expected = (models["splines"][name](*at) for models in (loaded, stored))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_an_old_orbax_checkpoint_needs_trainable_axes_on_its_target():
    stored, like = from_pickle(LAST, None), from_pickle(LAST, None)
    spline = like["splines"]["half_even"] = default_splines()["half_even"]
    with pytest.raises(ValueError, match=r"half_even\.(origin|spacing|points)"):
        from_orbax(LAST, like)
    like["splines"]["half_even"] = spline.scale(trainable=True)
    found, expected = (
        models["splines"]["half_even"](7.5, 1.2, 0)
        for models in (from_orbax(LAST, like), stored)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
