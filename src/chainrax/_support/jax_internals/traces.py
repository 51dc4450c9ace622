"""Which transforms are running, and what JAX raises under them."""

import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from chainrax._support.jax_internals.jaxprs import DEBUG_INFO, Aval

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What tracing raises for code that runs only on concrete arrays."""


# By name, because JAX exports few of these classes.
DIFFERENTIATING_TRACES = {"JVPTrace", "LinearizeTrace"}
_EAGER_TRACES = {*DIFFERENTIATING_TRACES, "JaxprTrace", "EvalTrace"}


_ANY_ARGUMENTS = inspect.signature(lambda *operands: None)


def spare_inspection(function: Any) -> None:
    """Tell JAX about a function of `*operands`, which it else inspects in each call.

    That takes a seventh of the time of tracing a small rule.
    """
    code = function.__code__
    place = f"{function.__name__} at {code.co_filename}:{code.co_firstlineno}"
    function.__signature__ = _ANY_ARGUMENTS
    function.__fun_debug_info__ = DEBUG_INFO._replace(func_src_info=place)


def is_tracer(leaf: object) -> bool:
    """Whether `leaf` belongs to a running transform."""
    return isinstance(leaf, jax.core.Tracer)


def is_argument(leaf: object) -> bool:
    """Whether `leaf` came into a transform from outside, or is being differentiated."""
    trace = type(getattr(leaf, "_trace", None)).__name__
    if trace == "DynamicJaxprTrace":
        return getattr(leaf, "parent", None) is None
    return trace in DIFFERENTIATING_TRACES


def weakly_typed(array: np.ndarray) -> jax.Array:
    """`array` with the weak type of a Python number, which no public call gives it."""
    return jax.lax.convert_element_type_p.bind(
        jax.device_put(array), new_dtype=array.dtype, weak_type=True, sharding=None
    )


def is_ref(leaf: object) -> bool:
    """Whether `leaf` is a mutable `jax.Ref`, traced or not."""
    return isinstance(leaf, jax.Ref)


def is_staging() -> bool:
    """Whether operations on concrete arrays are being traced, as under `jit`."""
    # Asked by trying, since no public function tells.
    return is_tracer(jax.lax.neg(np.float32(0)))


def running_transforms(start: Any = None) -> Iterator[Any]:
    """The traces that an operation would pass through now, innermost first."""
    trace = start or core.find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_eager() -> bool:
    """Whether operations run at once: nothing but differentiation is going on."""
    return all(type(t).__name__ in _EAGER_TRACES for t in running_transforms())


def is_top_level() -> bool:
    """Whether no transform at all is running."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


class StagingTrace:
    """The innermost trace that is making a jaxpr now, such as that of a `jit`."""

    def __init__(self) -> None:
        traces = running_transforms()
        own = next((t for t in traces if type(t).__name__ == "DynamicJaxprTrace"), None)
        # Weakly, or JAX's leak checker would blame whoever keeps this.
        self._trace = None if own is None else weakref.ref(own)

    def has_outlived(self, values: Iterable[object]) -> bool:
        """Whether it has ended, and one of its tracers is among `values`.

        JAX does not notice that until it compiles, and then cannot name the cause.
        """
        own = self._trace and self._trace()
        if own is None or any(own is trace for trace in running_transforms()):
            return False
        return any(getattr(x, "_trace", None) is own for x in values if is_tracer(x))


def outside_linearization(values: Sequence[object]) -> AbstractContextManager[Any]:
    """For work on `values` alone, skip the trace that picks out a JVP's linear part.

    That trace wraps even known arrays, and a closure would keep them past its end.
    """
    trace: Any = core.find_top_trace(())
    if type(trace).__name__ != "JaxprTrace" or any(
        type(value).__name__ == "JaxprTracer" for value in values
    ):
        return nullcontext()
    return core.set_current_trace(trace.parent_trace)


def zeros_of(aval: Aval) -> jax.Array:
    """Zeros of a type, and so with its sharding."""
    return ad.zeros_like_aval(aval)


def refuses_symbolic_zeros(error: Exception) -> bool:
    """Whether an eager `shard_map` raised this for a rule with symbolic zeros."""
    return "symbolic_zeros support with shard_map" in str(error)


def lacks_axis_name(error: Exception) -> bool:
    """Whether JAX raised this for a collective outside its `vmap` or `shard_map`."""
    return "unbound axis name" in str(error).lower()


def refuses_tangent_structure(error: Exception) -> bool:
    """Whether `jax.jvp` raised this for tangents that are unlike their primals."""
    return "arguments to jax.jvp must have the same tree structure" in str(error)


def is_pairing_leaves(depth: int) -> bool:
    """Whether `tree.map` called the function that is `depth` frames above the caller.

    JAX compares the static data of pytree nodes in one way for two purposes: to pair
    the leaves of trees, and to look up a compiled program. Only the caller differs.
    """
    code = sys._getframe(depth + 1).f_code
    is_in_tree_util = code.co_filename == jax.tree_util.tree_map.__code__.co_filename
    return is_in_tree_util and "flatten_up_to" in code.co_names
