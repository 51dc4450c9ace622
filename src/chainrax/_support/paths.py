"""The paths of leaves, and the patterns by which users pick some."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from chainrax._support.messages import describe
from chainrax._support.parameters import Keys, is_variable

Patterns = str | Sequence[str] | Callable[[str], bool] | None


def leaf_paths(tree: Any, root: str = "") -> list[str]:
    """The path of each leaf, such as `args[0].layers[1].weight`."""
    return [root + keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def leaf_names(tree: Any, root: str = "") -> list[str]:
    """The paths as a user thinks of them: by a Chain's names, and without boxes.

    A class takes part by defining `_name_keys`, which rewrites the keys below it.
    """
    return [root + keystr(keys) for keys in _named_keys(tree)]


def _renames(node: Any) -> bool:
    return hasattr(type(node), "_name_keys") or is_variable(node)


def _named_keys(tree: Any) -> Iterator[Keys]:
    parts = jax.tree.leaves_with_path(tree, lambda x: x is not tree and _renames(x))
    for keys, node in parts:
        if _renames(tree):
            keys = keys[1:] if is_variable(tree) else tree._name_keys(keys)
        for inner in _named_keys(node) if node is not tree and _renames(node) else [()]:
            yield (*keys, *inner)


def matching(
    where: str, option: str, patterns: Any, roots: dict[str, Any]
) -> list[bool]:
    """For each leaf of some named trees, whether a pattern or a predicate picks it.

    A pattern matches whole parts anywhere in a leaf's path or name, and `*` stands for
    anything. One that matches nothing is an error, since it is most likely a slip.
    """
    paths = [path for root, tree in roots.items() for path in leaf_paths(tree, root)]
    if callable(patterns):
        return [bool(patterns(path)) for path in paths]
    names = [name for root, tree in roots.items() for name in leaf_names(tree, root)]
    spellings = [tuple(map(_dotted, pair)) for pair in zip(paths, names, strict=True)]
    flags = [False] * len(paths)
    for pattern in patterns if isinstance(patterns, tuple | list | set) else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{where}: {option} takes a pattern such as 'layers[0]', a list of "
                f"them or a predicate on the path, but got {describe(pattern)}."
            )
        text = ".*".join(map(re.escape, _dotted(pattern).split("*")))
        search = re.compile(rf"(^|\.){text}($|\.)").search
        hits = [any(map(search, pair)) for pair in spellings]
        if not any(hits):
            raise ValueError(
                f"{where}: {option}={pattern!r} matches no leaf. Use a part of one of "
                f"the paths {[name for name in names if name != 'self'][:12]}."
            )
        flags = [flag or hit for flag, hit in zip(flags, hits, strict=True)]
    return flags


def _dotted(path: str) -> str:
    """One spelling for attributes, keys and indices."""
    return re.sub(r"""[\]'"]""", "", path).replace("[", ".").strip(".")
