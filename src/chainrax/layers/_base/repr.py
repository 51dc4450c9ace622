"""Printing a model like its constructor, with shapes in place of arrays."""

import itertools
import math
from typing import Any

import jax

from chainrax._support.leaves import is_array
from chainrax._support.messages import describe
from chainrax._support.parameters import frozen_leaves
from chainrax.layers._constants.captures import function_name

_INDENT = "    "


def layer_repr(layer: Any) -> str:
    """One line for a simple layer, and one line per argument for a nested one."""
    return _show(layer) + _count_comment(layer)


def _is_layer(value: Any) -> bool:
    return hasattr(type(value), "_repr_arguments")


def _show(value: Any) -> str:
    if is_array(value):
        return describe(value)
    if _is_layer(value):
        return _enclose(f"{type(value).__name__}(", value._repr_arguments(), ")")
    if type(value) is dict:
        return _enclose("dict(", list(value.items()), ")")
    if type(value) is list:
        return _enclose("[", [(None, item) for item in value], "]")
    if type(value) is tuple:
        end = ",)" if len(value) == 1 and not _is_nested(value) else ")"
        return _enclose("(", [(None, item) for item in value], end)
    paths, _ = jax.tree_util.tree_flatten_with_path(value)
    arrays = [(_path_name(path), leaf) for path, leaf in paths if is_array(leaf)]
    if arrays:
        return _enclose(f"{type(value).__name__}(", arrays, ")")
    return " ".join(function_name(value).split())


def _path_name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".").removesuffix(".value")


def _is_nested(value: Any) -> bool:
    return any(map(_is_layer, jax.tree.leaves(value, is_leaf=_is_layer)))


def _enclose(start: str, arguments: Any, end: str) -> str:
    texts = [
        f"{name}={_show(value)}" if name is not None else _show(value)
        for name, value in arguments
    ]
    values = [value for _, value in arguments]
    fits = len(values) == 1 and "\n" not in texts[0]
    if fits or not _is_nested(values):
        return start + ", ".join(texts) + end
    lines = [
        f"{text},{_count_comment(value) if callable(value) else ''}"
        for text, value in zip(texts, values, strict=True)
    ]
    body = "\n".join(lines).replace("\n", "\n" + _INDENT)
    return f"{start}\n{_INDENT}{body}\n{end}"


def _count_comment(value: Any) -> str:
    sizes = [math.prod(x.shape) if is_array(x) else 0 for x in jax.tree.leaves(value)]
    count, frozen = sum(sizes), sum(itertools.compress(sizes, frozen_leaves(value)))
    if not count:
        return ""
    comment = f"  # {count:,} parameter{'s' if count != 1 else ''}"
    return f"{comment}, {frozen:,} frozen" if frozen else comment
