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

from chainrax._explain.findings import growth, nonfinite, precision, zeros
from chainrax._explain.place import Place
from chainrax._explain.replay import Compiled, Replay
from chainrax._explain.report import Cotangent, Explanation, Remark
from chainrax._explain.steps import Recorder
from chainrax._explain.subject import Subject, positions, without_aux
from chainrax._support.jax_internals.traces import is_staging, is_tracer
from chainrax._support.leaves import PyTree
from chainrax._support.messages import first_line, name_of
from chainrax._support.validation import require_function
from chainrax.rules._differentiate import require_floats


def explain(
    f: Callable[..., PyTree],
    /,
    *args: PyTree,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    **kwargs: Any,
) -> Explanation:
    """Run the backward pass of `f` and describe it. Print the result.

    It names the operation, the line and the turn of the loop that make the first NaN
    or infinity to reach the value or the gradient, also inside `jit`, `checkpoint`,
    `cond` and `scan`. It points at a gradient that vanishes or explodes across layers
    or turns, at where it becomes all zeros, and at changes of precision. It lists the
    hand-written rules in the order in which they ran, with their cotangents, and the
    gradient of each float leaf.

    Parts of `f` run several times. Call it outside `jit`.

    Args:
        f: Any JAX function. A value that is not a scalar gets a cotangent of ones.
        *args: Any pytrees. Their float leaves are differentiated.
        argnums: Differentiate only these arguments, as `jax.grad` does. Unlike there,
            the default is all of them.
        has_aux: Whether `f` returns `(value, aux)`, of which `aux` is ignored.
        **kwargs: Passed to `f`, and not differentiated.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> report = cr.explain(lambda x: jnp.sqrt(x).sum(), jnp.zeros(2))
        >>> print(report.findings[0].message)
        The first infinity of the backward pass comes from sqrt at ...
    """
    require_function("explain", f, "explain(f, *args)")
    name = name_of(f)
    where = f"explain of {name}"
    if is_staging() or any(map(is_tracer, jax.tree.leaves(args))):
        raise TypeError(
            f"{where} needs concrete arrays, but was called inside jit, vmap or a "
            "loop. Call it outside, on the whole function: it looks inside."
        )
    chosen = positions(where, argnums, len(args))
    asked = tuple(arg if n in chosen else None for n, arg in enumerate(args))
    require_floats(where, asked, "args")
    f = functools.partial(f, **kwargs)
    recorder = Recorder()
    with jax.debug_nans(False), jax.debug_infs(False):
        function = without_aux(where, f) if has_aux else f
        subject = recorder.watching(Subject.of)(function, args, chosen)
        notes, tape, faults, trends = list(subject.notes), None, [], []
        if subject.jaxpr is None:
            values, gradients = recorder.watching(_differentiate)(subject, None)
            steps = recorder.take_steps()
        else:
            replays = _Replays(subject, recorder)
            values, gradients = _differentiate(subject, replays)
            with _silence():
                first = replays.run(recorder.after_pullback)
                if first.errors:  # Then the replay has missed some steps.
                    where = first.errors[0][0].describe()
                    notes.append(f"The backward pass of {where} could not be replayed.")
                    recorder.take_steps()
                    recorder.watching(_differentiate)(subject, None)
                steps, tape = recorder.take_steps(), first.tape
                faults = replays.locate(first, values, gradients)
                try:
                    trends = growth.remarks(tape)
                except Exception as error:  # The other findings are worth having.
                    notes.append(f"No growth was measured: {first_line(error)}")
    leaves = list(map(Cotangent.of, subject.point, gradients))
    dead = [leaf.path for leaf in leaves if leaf.norm == 0 and 0 not in leaf.shape]
    findings = [
        *(faults or _symptoms(subject, values, gradients)),
        *trends,
        *zeros.remarks(tape, dead, subject.settings),
        *precision.remarks(tape, list(recorder.casts)),
    ]
    return Explanation(name, steps, leaves, list(dict.fromkeys(findings)), tuple(notes))


class _Replays:
    """Replays of one function, each of which opens more of what the last blamed."""

    def __init__(self, subject: Subject, recorder: Recorder) -> None:
        self._subject, self._recorder = subject, recorder
        self._opened: set[Place] = set()
        self._compiled: dict[Hashable, Compiled] = {}
        self._fill_zeros = False

    def run(self, after_pullback: Callable[..., None] | None = None) -> Replay:
        """Replay both passes."""
        replay = Replay(self._opened, self._compiled, self._recorder)
        replay.forward(self._subject)
        replay.backward(self._fill_zeros, after_pullback)
        return replay

    def locate(
        self, replay: Replay, values: list[jax.Array], gradients: list[jax.Array]
    ) -> list[Remark]:
        """The findings about what is not finite in the real values and gradients."""
        while True:
            tape = replay.tape
            of_value = nonfinite.find_fault(tape, tape.results, values)
            replayed = [node.cotangent for node in tape.arguments if node.varies]
            of_gradient = nonfinite.find_fault(tape, replayed, gradients)
            makers = [op for f in (of_value, of_gradient) if f for op in f.makers()]
            closed = {op.place for op in makers if op.is_closed} - self._opened
            is_missed = not (of_gradient or all(map(_is_finite, gradients)))
            if not closed and (self._fill_zeros or not is_missed):
                return list(nonfinite.remarks(tape, of_value, of_gradient))
            self._opened |= closed
            self._fill_zeros |= is_missed
            replay = self.run()


def _differentiate(
    subject: Subject, replays: _Replays | None
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The value and the gradients, as `jax.grad` gives them."""
    try:
        # The function may donate what it is given.
        copies = list(map(jnp.copy, subject.point.values()))
        values, pull = jax.vjp(subject.function, copies)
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
    subject: Subject, values: list[jax.Array], gradients: list[jax.Array]
) -> Iterator[Remark]:
    """What is not finite, for when the cause could not be found."""
    point = subject.point
    outcomes = [("The value", value) for value in values]
    outcomes += zip((f"The gradient of {p}" for p in point), gradients, strict=True)
    bad = [name for name, array in outcomes if not _is_finite(array)]
    given = point | subject.data
    inputs = [path for path, array in given.items() if bad and not _is_finite(array)]
    for path in inputs[:1]:
        yield Remark("nonfinite", f"{path} holds a NaN or an infinity from the start.")
    for name in bad[:1]:
        yield Remark("nonfinite", f"{name} holds a NaN or an infinity.")
