"""Record what a release promises: its interface, and files that it stored.

Run it with the release installed, and name a new folder beside this file:

    python tests/release/record.py tests/release/NAME

It uses public names only. What it builds for a release must not change once that is
recorded, so models for newer features go into a new function in `BUILDERS`. Where a
default has changed since, the builders spell out the old one, as the changelog says.
"""

import contextlib
import functools
import importlib
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import chainrax as cr
from chainrax import cli, interp, layers, regularizers
from chainrax.interp import BSpline, NoInterp
from chainrax.layers import Chain, Conv, Dense, SpatialTransformer, flatten

PACKAGES = ["", ".rules", ".check", ".interp", ".layers", ".regularizers"]
IMAGES = np.random.default_rng(0).random((2, 6, 6, 2), np.float32)


def build(seed):
    """Every kind of layer and of interpolant, with parameters drawn from `seed`."""
    key = jax.random.key(seed)
    table = jax.random.normal(key, (6, 5, 3))

    def transformer(warp, **options):
        small = jax.nn.initializers.normal(0.01)
        head = Dense.init(72, warp.size(), weight_init=small, key=key)
        return SpatialTransformer(Chain(flatten, head), transform=warp, **options)

    networks = {
        "convolutional": Chain(
            Conv.init((3, 3), 2, 4, jax.nn.gelu, padding="same", groups=2, key=key),
            layers.MaxPool((2, 2), stride=1),
            layers.MeanPool(2),
            functools.partial(flatten, batch_axes=1),
            layers.freeze(Dense.init(16, 5, key=key)),
            jax.lax.sin,
            head=Dense.init(5, 3, use_bias=False, key=key),
            strict=True,
        ),
        "foreign": Chain(
            layers.Linen.init(nn.RMSNorm(), IMAGES, key=key),
            functools.partial(flatten, batch_axes=0),
            eqx.nn.MLP(144, 2, 3, 1, jax.nn.gelu, jax.lax.sin, key=key),
            regularizers.l2,
        ),
        "affine": transformer(layers.Affine(), degree=3, boundary="flat", fill=0.5),
        "projective": transformer(layers.Projective(), out_shape=(3, 4)),
        "thin_plate": transformer(layers.ThinPlateSpline(3), degree=1, boundary="line"),
        "free_form": transformer(layers.FreeForm((3, 4)), extrapolate="reflect"),
    }
    linear = BSpline(1, boundary="line", grid="on_grid")
    mixed = [BSpline(3), BSpline(2, boundary="periodic"), NoInterp()]
    splines = {
        "scaled": interp.interpolate(
            table, mixed, extrapolate=["line", "periodic"], fill=float(seed)
        ).scale(origin=(-1.0, float(seed)), spacing=(0.5 + seed, 2.0), trainable=True),
        "blended": interp.interpolate(table, BSpline(3), extrapolate="blend", fill=2.0),
        "cut": interp.interpolate(table, linear, fill=np.nan),
        "unfiltered": interp.interpolate(
            table.astype(jnp.float16),
            [BSpline(5), BSpline(0), BSpline(2, boundary="free")],
            extrapolate="flat",
            prefilter=False,
            backend="xla",
        ),
    }
    return {"networks": networks, "splines": splines}


def build_with_tables(seed):
    """Those, and residual blocks, dropout, uneven axes and vector values."""
    models, key = build(seed), jax.random.key(seed)
    table = jax.random.normal(key, (6, 5, 3))
    rising = np.float32([-4, -1, 0.5, 2, 5, 10]) * (1 + seed / 8)
    falling = np.float32([4, 3, 1, 0, -8]) * (1 + seed / 8)
    block = Chain(Dense.init(2, 2, jnp.tanh, key=key), layers.Dropout(0.25))
    models["networks"]["residual"] = Chain(
        layers.Residual(block), layers.astype(Dense.init(2, 3, key=key), jnp.float16)
    )
    linear = BSpline(1, boundary="line")
    specs = [BSpline(3, boundary="free"), linear, NoInterp()]
    periodic = [BSpline(3, boundary="periodic"), linear, NoInterp()]
    models["splines"] |= {
        "uneven": interp.interpolate(
            table, specs, points=(rising, falling, None), extrapolate="line"
        ).scale(trainable=True),
        "half_even": interp.interpolate(
            table, specs, points=(rising, None, None)
        ).scale(trainable=True),
        "held": interp.interpolate(table, BSpline(2), extrapolate="reflect").scale(
            origin=-2.0, spacing=1.5, trainable=False
        ),
        "vector": interp.interpolate(jnp.stack([table, -table], -1), [BSpline(3)] * 3),
        "periodic": interp.interpolate(table, periodic, extrapolate="fill"),
        "complex": interp.interpolate(table * (1 + 2j), extrapolate="flat"),
    }
    return models


BUILDERS = {"0.1.0": build, "6a98bef": build_with_tables}


def tangents():
    """Every kind of tangent and of projector that can be pickled."""
    weight = np.float32([[1, 2], [3, 4]])
    return {
        "fields": cr.Tangent(weight=weight, bias=cr.ZeroTangent(), f=cr.NoTangent()),
        "missing": cr.not_implemented("a reason"),
        "projectors": [cr.Symmetric(), cr.Diagonal(), cr.Masked(weight > 2)],
    }


def audited_arguments():
    """Every kind of input that a file of the audit can hold."""
    x = jnp.array([0.5, -1.5])
    extras = {
        "key": jax.random.key(3),
        "narrow": x.astype(jnp.bfloat16),
        "layer": Dense(jnp.eye(2), x, jax.nn.relu),
        "plain": [None, "same", 3, np.dtype("int8"), (True, 2j)],
    }
    return x, extras


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def wrong_square(x, extras):
    return x**2


wrong_square.defvjp(lambda x, extras: (x**2, x), lambda extras, x, dy: (dy * x,))


@jax.jit
def outputs(models):
    """What the models of `build` compute, inside their domains and outside."""
    at = np.float32([-3.1, 0.3, 1.7, 4.2, 9.4]), np.float32([1.2, 0.1, 3.3, 2.6, -7])
    at = (*at, np.int32([0, 1, 2, 1, 0]))
    return {
        **{name: model(IMAGES) for name, model in models["networks"].items()},
        **{name: spline(*at) for name, spline in models["splines"].items()},
        "slope": models["splines"]["scaled"].gradient(*at),
    }


def public_objects():
    """Each public object by its dotted name."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"chainrax{package}")
        found |= {f"{module.__name__}.{n}": getattr(module, n) for n in module.__all__}
    return found


def parameters(function):
    """Each parameter as its name, its kind and, where it has one, its default."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []

    def spell(default):
        text = getattr(default, "__name__", None) or repr(default)
        return re.sub(r"<.*>", "...", text)

    return [
        f"{p.name}:{p.kind.name}" + f"={spell(p.default)}" * (p.default is not p.empty)
        for p in found
    ]


def interface():
    """The parameters of every public function, class and method."""
    found = {}
    for name, value in public_objects().items():
        found[name] = parameters(value)
        for member in dir(value) if isinstance(value, type) else ():
            own = any(
                member in vars(base) and base.__module__.startswith("chainrax")
                for base in value.__mro__
            )
            if own and (member == "__call__" or not member.startswith("_")):
                found[f"{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def flags(*command):
    """The options that a command's help lists."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


def picklable(objects):
    """Those that pickle by name, as a layer or a spline that holds them would."""
    found = {}
    for name, value in objects.items():
        with contextlib.suppress(pickle.PicklingError):
            if pickle.loads(pickle.dumps(value)) is value:
                found[name] = value
    return found


def record(folder):
    folder.mkdir()
    models = BUILDERS[folder.name](seed=1)
    np.savez(folder / "outputs.npz", **outputs(models))
    (folder / "tangents.pickle").write_bytes(pickle.dumps(tangents()))
    audit = cr.audit(wrong_square, *audited_arguments())
    audit.reports[0].save(folder / "audit.npz")
    layers.save(folder / "saved.msgpack", models)
    (folder / "flax.msgpack").write_bytes(
        flax.serialization.to_bytes(models["networks"]["convolutional"])
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "orbax", models)
    (folder / "orbax/commit_success.txt").write_text("")  # it holds an absolute path
    (folder / "models.pickle").write_bytes(pickle.dumps(models))
    (folder / "names.pickle").write_bytes(pickle.dumps(picklable(public_objects())))
    promised = {
        "signatures": {name: " ".join(found) for name, found in interface().items()},
        "flags": {
            name: " ".join(flags(*name.split()))
            for name in ("", "info", "check", "audit")
        },
    }
    (folder / "interface.json").write_text(json.dumps(promised, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
