"""Which floats a check leaves alone, and notes that name all that it skipped."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from chainrax._support.jax_internals.custom_rules import nondiff_argnums
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import is_differentiable
from chainrax._support.parameters import floats_are_settings
from chainrax._support.paths import leaf_paths
from chainrax.check._problem import Primal, Problem
from chainrax.check._vectors import Vectors, divided


def find_settings(problem: Problem, *, reverse: bool) -> list[str]:
    """The floats that are settings of the function, rather than its variables.

    They are its `nondiff_argnums`, the Python floats of an Equinox module, and the
    Python floats that stop it from working when JAX traces them.
    """
    settings = []
    for n in nondiff_argnums(problem.rule) & set(range(len(problem.args))):
        settings += leaf_paths(problem.args[n], f"args[{n}]")
    numbers = [leaf.path for leaf in problem.leaves if leaf.is_python_number]
    has_arrays = len(numbers) < len(problem.leaves)
    for root, tree in problem.roots.items() if numbers and has_arrays else ():
        for keys, node in jax.tree.leaves_with_path(tree, floats_are_settings):
            if floats_are_settings(node):
                inside = leaf_paths(node, root + jax.tree_util.keystr(keys))
                settings += set(inside) & set(numbers)

    def runs(held: Sequence[str], stage: Callable[..., object]) -> bool:
        fewer = problem.without([*settings, *held])
        try:
            outputs = stage(fewer.function.__call__, fewer.point)
            if fewer.reference:
                stage(fewer.reference.__call__, fewer.point)
        except Exception:
            return False
        apply, seeds = (fewer.pull, outputs) if reverse else (fewer.push, fewer.point)
        try:
            stage(apply, fewer.point, seeds)
        except Exception as error:  # Any other is the rule's fault, and reported later.
            return not isinstance(error, NEEDS_VALUES)
        return True

    # A function of numbers alone may branch on them, so it need only run eagerly.
    free = [path for path in numbers if path not in settings]
    for stage in [jax.eval_shape] * has_arrays + [lambda f, *args: f(*args)]:
        if not free or runs([], stage):
            break
        if runs(free, stage):
            settings += [
                p for p in free if not runs([q for q in free if q != p], stage)
            ]
            break
    return [leaf.path for leaf in problem.leaves if leaf.path in settings]


def listed(names: Sequence[str], separator: str = ", ", most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest


def name_skipped(
    problem: Problem, primal: Primal, weights: np.ndarray, directions: list[Vectors]
) -> Iterator[str]:
    """A note for each kind of float that is neither held nor tested."""
    kwargs = problem.kwargs
    keywords = zip(leaf_paths(kwargs, "kwargs"), jax.tree.leaves(kwargs), strict=True)
    inputs = [leaf for leaf in problem.leaves if leaf.values.size]
    used = divided(np.abs(weights).sum(axis=0), primal.outputs)
    outputs = list(zip(primal.paths, primal.outputs, used, strict=True))
    groups = {
        "keyword arguments are never moved": [
            path for path, leaf in keywords if is_differentiable(leaf)
        ],
        "no given direction moves them": [
            leaf.path
            for leaf in inputs
            if directions and not any(each[leaf.number].any() for each in directions)
        ],
        "they are not finite": [
            f"elements of {path}"
            for path, array in [(x.path, x.values) for x in inputs]
            + [x[:2] for x in outputs]
            if not np.isfinite(array).all()
        ],
        "the given cotangent is zero there": [
            path for path, y, used in outputs if np.isfinite(y).any() and not used.any()
        ],
    }
    for reason, paths in groups.items():
        if paths:
            yield f"Not checked, since {reason}: {listed(paths)}."
