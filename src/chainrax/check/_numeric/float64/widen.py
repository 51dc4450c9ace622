"""Running a trace in double precision, with its branches and random draws as given."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.jax_internals import custom_rules, jaxprs, kernels
from chainrax._support.jax_internals.jaxprs import Aval, Equation, Jaxpr
from chainrax._support.leaves import is_inexact
from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.float64.callbacks import HostCall
from chainrax.check._numeric.float64.traits import DRAWING, Changes, Traits
from chainrax.check._vectors import epsilon, is_round, wide_dtype, widest

Values = list[Any]

# Operations with one of these words in their names need the types they were traced at.
_FOREIGN = ("callback", "ffi", "custom_call", "pallas")
_TYPED = (*_FOREIGN, "bitcast", "nextafter", "rng", "random_gamma")
_COMPARISONS = {"lt", "le", "gt", "ge"}


class Widener:
    """Interprets one jaxpr on doubles, and fills in its `traits`.

    Hand-written rules are left out, so autodiff of it is a second opinion.
    """

    def __init__(self, jaxpr: Jaxpr, *, opens_kernels: bool = True) -> None:
        self.traits, self._jaxpr, self._opens_kernels = Traits(), jaxpr, opens_kernels
        self._x64 = jax.enable_x64.value
        self._changes: Changes | None = None
        self._reads_bits = self._in_loop = self._in_kernel = False
        self._made: dict[int, Any] = {}

    def __call__(self, inputs: Sequence[Any], changes: Changes | None = None) -> Values:
        self._changes, self._rng = changes, np.random.default_rng(0)
        return self._run(self._jaxpr, *inputs)

    def _run(self, jaxpr: Jaxpr, *inputs: Any) -> Values:
        outer, self._reads_bits = self._reads_bits, False
        results = jaxprs.interpret(jaxpr, inputs, self._step, self._constant)
        self._reads_bits = outer
        return results

    def _constant(self, value: Any, aval: Aval) -> Any:
        if isinstance(aval, jax.ref.AbstractRef):
            # A copy, so that no evaluation changes the user's state or the next one's.
            return jax.new_ref(value[...].astype(wide_dtype(aval)))
        if not is_inexact(aval):
            # With 64-bit types on, a bare integer would become an int64.
            return (
                value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
            )
        wide = np.asarray(value, aval.dtype).astype(widest(aval.dtype))
        changes, eps, factor = self._changes, epsilon(aval.dtype), 1.0
        if self._in_kernel:  # It can capture nothing, and so no `Changes`.
            if not is_round(wide, eps).all():
                self.traits.kernel_eps = max(self.traits.kernel_eps, eps)
            return wide
        if wide.size == 1 and wide.dtype.kind == "f" and np.isfinite(wide).all():
            scalars = self.traits.scalars
            place = scalars.setdefault(wide.item(), len(scalars))
            factor = 1.0 if changes is None else changes.factors[place]
        if eps > tol.DOUBLE and (rounded := ~is_round(wide, eps)).any():
            self.traits.constants_eps = max(self.traits.constants_eps, eps)
            if changes is not None:
                angles = changes.rounding * self._rng.uniform(0, 100, wide.shape)
                factor *= 1 + eps / 2 * rounded * jnp.sin(angles)
        return wide if changes is None else wide * factor

    def _step(self, eqn: Equation, values: Values) -> Values:
        name = eqn.primitive.name
        self._observe(eqn)
        if (body := custom_rules.body_of(eqn)) is not None:
            return self._run(body, *values)
        if name == "while":
            return self._bounded_loop(eqn, values)
        if name == "scan" and not self._in_kernel and jaxprs.only_repeats(eqn):
            return self._repeated(eqn, values)
        if name in DRAWING and self._changes is not None and not self._in_kernel:
            bits, kind = jax.random.key_data(values[0]), jax.random.key_impl(values[0])
            values[0] = jax.random.wrap_key_data(bits ^ self._changes.salt, impl=kind)
        if jaxprs.is_control_flow(eqn):
            return jaxprs.rerun_control_flow(eqn, values, self._run)
        if kernels.is_kernel(eqn) and self._opens_kernels:
            return self._kernel(eqn, values)
        if name == "reduce_precision":
            return values
        if name == "reciprocal":  # Pallas's own, which may be approximate.
            return [1 / values[0]]
        if name in ("debug_callback", "debug_print"):
            return []
        if name == "pure_callback":
            return self._once(eqn, lambda: HostCall(eqn, self.traits))(values)
        if any(word in name for word in _TYPED):
            return self._draw_by_quantile(eqn, values, self._as_given(eqn, values))
        if (body := self._once(eqn, lambda: self._implementation(eqn))) is not None:
            return self._run(body, *values)
        if not any(is_inexact(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            return jaxprs.bind(eqn, values)
        try:
            results = jaxprs.bind(eqn, values, self._wide_params(eqn))
        except Exception:
            return self._as_given(eqn, values)
        return self._turn_vectors(eqn, self._widen_results(results))

    def _kernel(self, eqn: Equation, values: Values) -> Values:
        self.traits.is_stand_in |= kernels.is_compiled(eqn)
        outer, self._in_kernel = self._in_kernel, True
        results = kernels.rerun_kernel(eqn, values, self._run, wide_dtype)
        self._in_kernel = outer
        return results

    def _once(self, eqn: Equation, make: Callable[[], Any]) -> Any:
        """What is made for an equation lasts over all traces of this function."""
        if id(eqn) not in self._made:
            self._made[id(eqn)] = make()
        return self._made[id(eqn)]

    def _implementation(self, eqn: Equation) -> Jaxpr | None:
        with jax.enable_x64(self._x64):
            return jaxprs.implementation(eqn)

    def _observe(self, eqn: Equation) -> None:
        name, traits = eqn.primitive.name, self.traits
        traits.operations.add(name)
        if not (eqn.invars and is_inexact(before := eqn.invars[0].aval)):
            return
        traits.comparisons += name in _COMPARISONS
        traits.adapts_steps |= name == "pow" and self._in_loop
        self._reads_bits |= "bitcast" in name
        if name == "convert_element_type" and is_inexact(after := eqn.outvars[0].aval):
            known = max(
                epsilon(before.dtype), epsilon(traits.narrowest or before.dtype)
            )
            if epsilon(after.dtype) > known and not before.weak_type:
                traits.narrowest = after.dtype

    def _wide_params(self, eqn: Equation) -> dict[str, Any]:
        params = jaxprs.retrace_reductions(eqn, self._reduction)
        for key, value in params.items():
            if isinstance(value, np.dtype) and jnp.issubdtype(value, jnp.inexact):
                params[key] = widest(value)
        if "precision" in params:  # A preset would round the operands of a product.
            params["precision"] = None
        return params

    def _reduction(self, body: Jaxpr, avals: Sequence[Aval]) -> Jaxpr:
        """The small function of a scatter or a reduction, which can capture nothing."""
        types = [a.update(dtype=wide_dtype(a)) for a in avals]
        return jaxprs.trace(lambda *inputs: Widener(body)(inputs), types)[0]

    def _as_given(self, eqn: Equation, values: Values) -> Values:
        is_foreign = any(word in eqn.primitive.name for word in _FOREIGN)
        self.traits.opaque |= is_foreign
        pairs = zip(values, eqn.invars, strict=True)
        narrow = [x.astype(v.aval.dtype) if is_inexact(v.aval) else x for x, v in pairs]
        # Floats made of integers alone, as random draws are, lose nothing of the point.
        floats = [
            var.aval
            for var in eqn.invars
            if is_inexact(var.aval) and not jaxprs.is_literal(var)
        ]
        moves = self._reads_bits or bool(floats)
        if is_foreign:  # Its inputs are rounded, however fine its results are.
            self.traits.eps = max(
                [self.traits.eps, *(epsilon(x.dtype) for x in floats)]
            )
        return self._widen_results(jaxprs.bind(eqn, narrow), loses_digits=moves)

    def _widen_results(self, results: Values, *, loses_digits: bool = True) -> Values:
        for n, result in enumerate(results := list(results)):
            if is_inexact(result) and result.dtype != widest(result.dtype):
                if loses_digits:
                    self.traits.eps = max(self.traits.eps, epsilon(result.dtype))
                results[n] = result.astype(widest(result.dtype))
        return results

    def _bounded_loop(self, eqn: Equation, values: Values) -> Values:
        """A while loop that gives NaN where a step has kept it from converging."""
        *parts, start = jaxprs.while_parts(eqn, values)
        test, body = (functools.partial(self._run, j, *consts) for j, consts in parts)

        def goes_on(state: tuple[Any, Values]) -> jax.Array:
            return jnp.any(test(*state[1])[0]) & (state[0] < tol.MAX_TURNS)

        def turn(state: tuple[Any, Values]) -> tuple[Any, Values]:
            new, (flag,) = body(*state[1]), test(*state[1])
            if jnp.ndim(flag):  # Under vmap, members that have finished stand still.
                new = [
                    jnp.where(jnp.expand_dims(flag, range(flag.ndim, a.ndim)), a, b)
                    for a, b in zip(new, state[1], strict=True)
                ]
            return state[0] + 1, new

        outer, self._in_loop = self._in_loop, True
        turns, results = lax.while_loop(goes_on, turn, (0, start))
        self._in_loop = outer
        ended = turns < tol.MAX_TURNS
        return [jnp.where(ended, x, jnp.nan) if is_inexact(x) else x for x in results]

    def _repeated(self, eqn: Equation, values: Values) -> Values:
        """A loop such as `fori_loop`, which `Changes` may run several times over."""
        self.traits.repeats = True
        constants, start, _ = jaxprs.scan_operands(eqn, values)

        def run(_: Any, state: Values) -> Values:
            return jaxprs.rerun_control_flow(eqn, [*constants, *state], self._run)

        if self._changes is None:
            return run(0, start)
        return lax.fori_loop(np.int32(0), self._changes.turns, run, start)

    def _turn_vectors(self, eqn: Equation, results: Values) -> Values:
        """Give the vectors of a complex decomposition the phases of `Changes`."""
        name, traits = eqn.primitive.name, self.traits
        if name not in ("eig", "eigh", "svd") or len(results) < 2:
            return results
        place = {"eigh": 0, "svd": 1, "eig": len(results) - 1}[name]
        vectors, shape = results[place], results[name == "eigh"].shape
        if vectors.dtype.kind != "c" or vectors.shape[-1] != shape[-1]:
            return results
        used = traits.phase_count
        part = traits.phases.setdefault(id(eqn), slice(used, used + np.prod(shape)))
        if self._changes is not None:
            turn = jnp.exp(1j * self._changes.phases[part]).reshape(shape)
            results[place] = vectors * turn[..., None, :]
            if name == "svd" and results[2].shape[-2] == shape[-1]:
                results[2] = results[2] / turn[..., None]
        return results

    def _draw_by_quantile(self, eqn: Equation, values: Values, draws: Values) -> Values:
        """Gamma variates at fixed quantiles, if `Changes` asks for them."""
        if eqn.primitive.name != "random_gamma" or self._changes is None:
            return draws
        shape = draws[0].shape
        quantiles = np.random.default_rng(0).uniform(0.1, 0.9, shape)

        def halve(turn: jax.Array, log: jax.Array) -> jax.Array:
            is_low = jax.scipy.special.gammainc(values[1], jnp.exp(log)) < quantiles
            return log + jnp.where(is_low, 256.0, -256.0) * 0.5 ** turn.astype(float)

        log = lax.fori_loop(np.int32(0), np.int32(64), halve, jnp.zeros(shape))
        exact = log if eqn.params["log_space"] else jnp.exp(log)
        return [jnp.where(self._changes.by_quantile, exact, draws[0])]
