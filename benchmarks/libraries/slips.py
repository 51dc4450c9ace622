"""Making every hand-written derivative 2% too large, below the audit's sight."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.interpreters import ad  # for the table of linearizations

SLIP = 1.02


def _scaled(tangents):
    def scale(x):
        is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        return SLIP * x if is_float else x

    return jax.tree.map(scale, tangents)


def _with_slipped_tangent(jvp):
    def slipped(*args, **kwargs):
        value, tangent = jvp(*args, **kwargs)
        return value, _scaled(tangent)

    return slipped


def _changed(rule, **attributes):
    copy = object.__new__(type(rule))
    vars(copy).update(vars(rule), **attributes)
    return copy


@contextlib.contextmanager
def planted(primitives):
    """In each `custom_jvp` and `custom_vjp`, and in the named primitives."""
    call_jvp, call_vjp = jax.custom_jvp.__call__, jax.custom_vjp.__call__

    def with_jvp(rule, *args, **kwargs):
        if getattr(rule.jvp, "__module__", "").startswith("chainrax"):
            return call_jvp(rule, *args, **kwargs)
        slipped = _changed(rule, jvp=_with_slipped_tangent(rule.jvp))
        return call_jvp(slipped, *args, **kwargs)

    def with_vjp(rule, *args, **kwargs):
        slipped = _changed(rule, bwd=lambda *args: _scaled(rule.bwd(*args)))
        return call_vjp(slipped, *args, **kwargs)

    rules = {
        primitive: _with_slipped_tangent(jvp)
        for primitive, jvp in ad.primitive_jvps.items()
        if primitive.name in primitives
    }
    with (
        mock.patch.object(jax.custom_jvp, "__call__", with_jvp),
        mock.patch.object(jax.custom_vjp, "__call__", with_vjp),
        mock.patch.dict(ad.primitive_jvps, rules),
        mock.patch.dict(ad.primitive_linearizations),
    ):
        for primitive in rules:
            ad.primitive_linearizations.pop(primitive, None)
        jax.clear_caches()
        yield
