"""Finding a layer that stands twice in a model, where JAX would see two."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from chainrax._support.jax_internals.traces import is_argument
from chainrax._support.leaves import PyTree, is_array, is_inexact
from chainrax._support.parameters import is_frozen, is_instance, is_variable
from chainrax.layers._base.nodes import children

_VARIABLE = "NNX variable"
# A part's place among the others, and a path inside it.
_Place = tuple[int, str]
# A plain tuple, so that it can be a constant: both places, and what stands there.
Tie = tuple[_Place, _Place, str]


class _Shareable(NamedTuple):
    path: str
    node: object
    is_frozen: bool


def find_ties(parts: Sequence[PyTree]) -> Iterator[Tie]:
    """Each further place of a layer or an NNX variable that may be trained."""
    leaves = jax.tree_util.tree_leaves(parts)
    # JAX comes here whenever it rebuilds a layer. A tie shows as a repeated leaf.
    if len(set(map(id, leaves))) == len(leaves):
        return
    first: dict[int, tuple[_Place, bool]] = {}
    for index, part in enumerate(parts):
        for path, node, frozen in _shareable("", part, False):
            other, other_frozen = first.setdefault(id(node), ((index, path), frozen))
            if other != (index, path) and not (frozen and other_frozen):
                kind = _VARIABLE if is_variable(node) else type(node).__name__
                yield other, (index, path), kind


def is_of_a_variable(tie: Tie) -> bool:
    """Whether the tie is NNX's, where sharing is always meant."""
    return tie[2] == _VARIABLE


def refuse_ties(parts: Mapping[str, PyTree], owner: str) -> None:
    """Refuse any tie among the named parts of a layer."""
    for tie in find_ties([*parts.values()]):
        raise tie_error(owner, [*parts], tie)


def tie_error(owner: str, names: Sequence[str], tie: Tie) -> ValueError:
    """The error for a tie among parts with these `names`."""
    first, second = (names[index] + path for index, path in tie[:2])
    return ValueError(
        f"{owner}: {first} is tied to {second}: they are one {tie[2]}. JAX would treat "
        "them as two, and the first update would untie them. To share it, keep it in "
        "one field of a layer that uses it twice. For two that start alike, use "
        "copy.deepcopy."
    )


def _shareable(path: str, node: Any, frozen: bool) -> Iterator[_Shareable]:
    """The nodes whose identity means that their parameters are shared.

    One array in two layers does not: two biases may well start from the same zeros.
    Nor does a frozen layer beside its trained self, as a teacher is beside its student.
    """
    frozen = frozen or is_frozen(node)
    is_layer = callable(node) and not is_instance(node, "flax.nnx", "Module")
    if is_variable(node) or (is_layer and not frozen):
        floats = [x for x in jax.tree.leaves(node) if is_array(x) and is_inexact(x)]
        # A model put together inside a loss adds up the gradients of both places.
        if not all(map(is_argument, floats)):
            yield _Shareable(path, node, frozen)
    for step, child in children(node):
        yield from _shareable(path + step, child, frozen)
