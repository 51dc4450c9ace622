"""Settings that change how rules are traced. JAX keys its caches on them."""

import contextlib
from collections.abc import Iterator

import jax

strict_place = jax.make_user_context(default_value=None)
"""None, or the words that an error of strict mode adds to the rule's name."""

observer = jax.make_user_context(default_value=None)
"""None, or the recorder of a running `explain`."""


@contextlib.contextmanager
def strict(enabled: bool = True, *, where: str = "") -> Iterator[None]:
    """Refuse a tangent whose dtype is not its primal's, where it would be cast.

    It applies to the rules that are called inside the block, whenever their
    pullbacks run.

    Args:
        enabled: False turns an enclosing strict mode off.
        where: Added to the error, to say which part of a model is meant.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> half = cr.custom_rule(lambda x: x / 2)
        >>> _ = half.def_rrule(lambda x: (x / 2, lambda dy: dy.astype("float32") / 2))
        >>> with cr.strict():
        ...     jax.grad(half)(jnp.float16(1))
        Traceback (most recent call last):
        chainrax.RuleError: ... is float32, but the primal is float16...
    """
    with strict_place(where if enabled else None):
        yield
