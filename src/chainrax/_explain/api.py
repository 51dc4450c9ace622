"""`explain`: run a backward pass, and say what happened in it.

JAX's own pass gives the gradients. A replay, one operation at a time, gives the causes.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._explain import nonfinite, precision, zeros
from chainrax._explain.place import Place
from chainrax._explain.replay import Replay
from chainrax._explain.report import Cotangent, Explanation, Remark
from chainrax._explain.steps import Recorder
from chainrax._support.jax_internals.jaxprs import Jaxpr, uses_refs
from chainrax._support.jax_internals.traces import NEEDS_VALUES, is_staging, is_tracer
from chainrax._support.leaves import FloatFunction, PyTree, is_array, is_differentiable
from chainrax._support.messages import name_of
from chainrax._support.paths import leaf_paths
from chainrax._support.validation import require_function
from chainrax.rules import _settings
from chainrax.rules._differentiate import require_floats


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the backward pass of `f` and describe it. Print the result.

    It names the operation, the line and the turn of the loop that make the first NaN
    or infinity to reach the value or the gradient, also inside `jit`, `checkpoint`,
    `cond` and `scan`. It points at changes of precision, and at where the gradient
    becomes all zeros. It lists the hand-written rules in the order in which they ran,
    with their cotangents, and the gradient of each float leaf.

    Parts of `f` run several times. Call it outside `jit`.

    Args:
        f: Any JAX function. A value that is not a scalar gets a cotangent of ones.
        *args: Any pytrees. Their float leaves are differentiated.
        **kwargs: Passed to `f`, and not differentiated.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> report = cr.explain(lambda x: jnp.sqrt(x).sum(), jnp.zeros(2))
        >>> print(report.findings[0].message)
        The first infinity of the backward pass comes from sqrt at ...
    """
    require_function("explain", f, "explain(f, *args)")
    name = name_of(f)
    if is_staging() or any(map(is_tracer, jax.tree.leaves(args))):
        raise TypeError(
            f"explain of {name} needs concrete arrays, but was called inside jit, vmap "
            "or a loop. Call it outside, on the whole function: it looks inside."
        )
    require_floats(f"explain of {name}", args, "args")
    recorder = Recorder()
    with _settings.observer(recorder), jax.debug_nans(False), jax.debug_infs(False):
        flat, jaxpr, notes = _trace(functools.partial(f, **kwargs), args)
        paths = flat.inputs.pick(leaf_paths(args, "args"))
        point = dict(zip(paths, map(jnp.asarray, flat.point), strict=True))
        replays = None if jaxpr is None else _Replays(jaxpr, point)
        values, gradients = _differentiate(flat, list(point.values()), replays)
        steps, tape, faults = recorder.take_steps(), None, []
        if replays:
            with _silence():
                first = replays.run(recorder.after_pullback)
                steps = steps if first.errors else recorder.take_steps()
                tape, faults = first.tape, replays.locate(first, values, gradients)
            notes += [
                f"The backward pass of {place.describe()} could not be replayed."
                for place, _ in first.errors[:1]
            ]
    leaves = list(map(Cotangent.of, paths, gradients))
    dead = [leaf.path for leaf in leaves if leaf.norm == 0 and 0 not in leaf.shape]
    findings = [
        *(faults or _symptoms(point, values, gradients)),
        *recorder.casts,
        *(precision.remarks(tape) if tape else ()),
        *zeros.remarks(tape, dead),
    ]
    return Explanation(name, steps, leaves, list(dict.fromkeys(findings)), tuple(notes))


def _trace(
    f: Callable[..., PyTree], args: Sequence[PyTree]
) -> tuple[FloatFunction, Jaxpr | None, list[str]]:
    """The function of its floats, its jaxpr if that can be replayed, and any notes."""

    def attempt(flat: FloatFunction) -> Jaxpr:
        return jax.make_jaxpr(flat)(list(map(jnp.asarray, flat.point)))

    flat, notes = FloatFunction(f, args), []
    try:
        try:
            jaxpr = attempt(flat)
        except Exception:
            moving = _all_but_settings(args)
            pairs = zip(leaf_paths(args, "args"), moving, strict=True)
            held = flat.inputs.pick([None if moves else path for path, moves in pairs])
            if not any(held):
                raise
            names = ", ".join(filter(None, held))
            notes.append(f"These Python floats were held fixed, as settings: {names}.")
            flat = FloatFunction(f, args, moving)
            jaxpr = attempt(flat)
    except NEEDS_VALUES:
        obstacle = "needs the values of its arrays in Python, so it cannot be traced"
    else:
        if not uses_refs(jaxpr.eqns):
            return flat, jaxpr, notes
        obstacle = "uses a mutable Ref, so it cannot be replayed"
    return flat, None, [*notes, f"No line is named: the function {obstacle}."]


def _all_but_settings(args: Sequence[PyTree]) -> list[bool]:
    """Flags for the float leaves, but for Python floats that are a model's fields."""
    pairs = jax.tree.leaves_with_path(tuple(args))
    has_weights = any(is_array(x) and is_differentiable(x) for _, x in pairs)
    return [
        is_differentiable(leaf)
        and not (
            has_weights
            and not is_array(leaf)
            and isinstance(keys[-1], jax.tree_util.GetAttrKey)
        )
        for keys, leaf in pairs
    ]


class _Replays:
    """Replays of one function, each of which opens more of what the last blamed."""

    def __init__(self, jaxpr: Jaxpr, point: dict[str, jax.Array]) -> None:
        self._jaxpr, self._point = jaxpr, point
        self._opened: set[Place] = set()
        self._compiled: dict[Hashable, Any] = {}
        self._fill_zeros = False

    def run(self, after_pullback: Callable[..., None] | None = None) -> Replay:
        """Replay both passes."""
        replay = Replay(self._opened, self._compiled)
        replay.forward(self._jaxpr, self._point)
        replay.backward(self._fill_zeros, after_pullback)
        return replay

    def locate(
        self, replay: Replay, values: list[jax.Array], gradients: list[jax.Array]
    ) -> list[Remark]:
        """The findings about what is not finite in the real values and gradients."""
        while True:
            tape = replay.tape
            of_value = nonfinite.find_fault(tape, tape.results, values)
            replayed = [node.cotangent for node in tape.arguments]
            of_gradient = nonfinite.find_fault(tape, replayed, gradients)
            makers = [op for f in (of_value, of_gradient) if f for op in f.makers()]
            closed = {op.place for op in makers if op.is_closed} - self._opened
            is_missed = not (of_gradient or all(map(_is_finite, gradients)))
            if not closed and (self._fill_zeros or not is_missed):
                return list(nonfinite.remarks(of_value, of_gradient))
            self._opened |= closed
            self._fill_zeros |= is_missed
            replay = self.run()


def _differentiate(
    flat: FloatFunction, floats: list[jax.Array], replays: _Replays | None
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The value and the gradients, as `jax.grad` gives them."""
    try:
        # The function may donate what it is given.
        values, pull = jax.vjp(flat, list(map(jnp.copy, floats)))
        return values, pull(list(map(jnp.ones_like, values)))[0]
    except Exception as error:
        with _silence(), contextlib.suppress(Exception):
            for place, again in replays.run().errors if replays else ():
                if type(again) is type(error):
                    where = place.describe()
                    error.add_note(f"explain: raised in the backward pass of {where}.")
                    break
        raise


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """What the function prints has been printed once, with the true values."""
    jax.effects_barrier()
    with contextlib.redirect_stdout(io.StringIO()):
        yield
        jax.effects_barrier()


def _is_finite(array: jax.Array) -> bool:
    return bool(np.isfinite(np.asarray(array)).all())


def _symptoms(
    point: dict[str, jax.Array], values: list[jax.Array], gradients: list[jax.Array]
) -> Iterator[Remark]:
    """What is not finite, for when the cause could not be found."""
    outcomes = [("The value", value) for value in values]
    outcomes += zip((f"The gradient of {p}" for p in point), gradients, strict=True)
    bad = [name for name, array in outcomes if not _is_finite(array)]
    inputs = [path for path, array in point.items() if bad and not _is_finite(array)]
    for path in inputs[:1]:
        yield Remark("nonfinite", f"{path} holds a NaN or an infinity from the start.")
    for name in bad[:1]:
        yield Remark("nonfinite", f"{name} holds a NaN or an infinity.")
