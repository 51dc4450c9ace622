"""`gradient`: `jax.grad` for arguments with any leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from chainrax._support.leaves import is_differentiable, is_numeric, replaced, split
from chainrax._support.messages import describe, name_of
from chainrax._support.validation import require_function
from chainrax.rules._errors import RuleError
from chainrax.rules._markers import NoTangent


def gradient(
    f: Callable[..., Any],
    /,
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    **kwargs: Any,
) -> Any:
    """The gradient of a real scalar function, as one tangent per argument.

    Unlike `jax.grad` it takes any leaves: those that are not floats get `NoTangent()`.

    Args:
        f: Returns a real scalar, or with `has_aux` that and anything else.
        *args: Any pytrees.
        argnums: Differentiate only these arguments. For one integer, the result is
            its bare tangent.
        has_aux: Return `(tangents, aux)`.
        **kwargs: Passed on to `f`.

    Raises:
        RuleError: If a chosen argument, or the whole call, has no float leaf.

    Examples:
        >>> import chainrax as cr
        >>> dx, dn = cr.gradient(lambda x, n: x**n, 3.0, 2)
        >>> float(dx), dn
        (6.0, NoTangent())
    """
    require_function("gradient", f, "gradient(f, *args)")
    name = f"gradient of {name_of(f)}"
    chosen = _chosen(name, args, argnums)

    def of_chosen(*values: Any) -> Any:
        result = f(*replaced(args, chosen, values), **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise RuleError(
                f"{name}: with has_aux the function must return (value, aux), but it "
                f"returned {describe(result)}."
            )
        value, aux = result if has_aux else (result, None)
        if not is_differentiable(value) or jnp.ndim(value) or jnp.iscomplexobj(value):
            raise RuleError(
                f"{name}: the function must return a real scalar, but it returned "
                f"{describe(value)}. Reduce it to one, or use chainrax.rrule."
            )
        arrays, skeleton = split(aux, lambda leaf: isinstance(leaf, jax.Array))
        return value, (arrays, Partial(skeleton.fill))

    floats, inputs = split(tuple(args[index] for index in chosen), is_differentiable)
    parts, (arrays, fill) = jax.grad(
        lambda floats: of_chosen(*inputs.fill(floats)), has_aux=True
    )(floats)
    tangents = inputs.fill(parts, rest=NoTangent())
    tangents = tangents[0] if isinstance(argnums, int) else tangents
    return (tangents, fill(arrays)) if has_aux else tangents


def _chosen(
    name: str, args: tuple[Any, ...], argnums: int | Sequence[int] | None
) -> list[int]:
    if argnums is None:
        require_floats(name, args, "args")
        return list(range(len(args)))
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    chosen = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if len(set(chosen)) != len(numbers):
        raise RuleError(
            f"{name}: argnums={argnums} must name different ones of the {len(args)} "
            "positional arguments."
        )
    for index in chosen:
        require_floats(name, args[index], f"args[{index}]")
    return chosen


def require_floats(name: str, tree: Any, root: str) -> None:
    """Refuse to differentiate with respect to nothing."""
    leaves = jax.tree.leaves_with_path(tree)
    if any(is_differentiable(leaf) for _, leaf in leaves):
        return
    numeric = [pair for pair in leaves if is_numeric(pair[1])] or leaves
    path, leaf = numeric[0] if numeric else ((), tree)
    where = root + jax.tree_util.keystr(path)
    raise RuleError(
        f"{name}: expected a float leaf in {root}, but there is none: {where} is "
        f"{describe(leaf)}, and integers have no gradient. Convert it, for example "
        "with jnp.asarray(x, jnp.float32).",
        path=where,
    )
