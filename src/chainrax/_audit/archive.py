"""A call's inputs as an `.npz` file, without pickles.

Plain arrays are `arr_0`, `arr_1` and so on, as `np.savez` writes them. Anything else
adds one entry of JSON, which says how the arrays make up the arguments.
"""

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import PyTree
from chainrax._support.messages import describe

LAYOUT = "chainrax_layout"
# A file may name the functions of these, but no other function.
_ACTIVATIONS = ("jax.nn", "jax.numpy", "chainrax.layers")


class Saved(NamedTuple):
    """Arguments, and the paths of the leaves that a check leaves alone."""

    args: Sequence[PyTree]
    kwargs: Mapping[str, PyTree]
    fixed: Sequence[str]


def write(path: Path, saved: Saved) -> None:
    """Write the file, unless an input cannot be described."""
    arrays: dict[str, Any] = {}
    args = [_encode(x, f"args[{n}]", arrays) for n, x in enumerate(saved.args)]
    kwargs = {key: _encode(x, key, arrays) for key, x in saved.kwargs.items()}
    if kwargs or saved.fixed or any(node[0] != "array" for node in args):
        layout = {"args": args, "kwargs": kwargs, "fixed": saved.fixed}
        arrays[LAYOUT] = np.array(json.dumps(layout))
    np.savez(path, **arrays)


def read(arrays: Mapping[str, np.ndarray]) -> Saved:
    """The inputs in a file that has a layout. Their classes must have been imported."""
    layout = json.loads(arrays[LAYOUT].item())
    return Saved(
        [_decode(node, arrays) for node in layout["args"]],
        {key: _decode(node, arrays) for key, node in layout["kwargs"].items()},
        layout["fixed"],
    )


def _encode(value: Any, path: str, arrays: dict[str, Any]) -> list[Any]:
    def store(array: Any) -> str:
        arrays[name := f"arr_{len(arrays)}"] = np.asarray(array)
        return name

    def encode(item: Any, key: str) -> list[Any]:
        return _encode(item, path + key, arrays)

    kind = type(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if is_key and isinstance(value, jax.Array):
            data = store(jax.random.key_data(value))
            return ["key", data, str(jax.random.key_impl(value))]
        if value.dtype.kind not in "fciub" or value.dtype.isbuiltin == 2:
            # NumPy's files do not know bfloat16 and its kin.
            return ["narrow", store(value.astype(np.float32)), value.dtype.name]
        return ["array", store(value)]
    if value is None or kind in (bool, int, float, str):
        return ["literal", value]
    if isinstance(value, float | complex):
        return ["number", store(value)]
    if kind in (tuple, list):
        return [kind.__name__, [encode(x, f"[{n}]") for n, x in enumerate(value)]]
    if kind is dict:
        return [
            "dict",
            [[encode(k, ""), encode(x, f"[{k!r}]")] for k, x in value.items()],
        ]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if _is_record(kind):
        is_tuple = isinstance(value, tuple)
        names = (
            value._fields if is_tuple else [f.name for f in dataclasses.fields(kind)]
        )
        fields = {name: encode(getattr(value, name), f".{name}") for name in names}
        return ["record", kind.__module__, kind.__qualname__, fields]
    for module in _ACTIVATIONS:
        name = getattr(value, "__name__", "")
        if getattr(sys.modules.get(module), name, None) is value:
            return ["function", module, name]
    raise ValueError(
        f"save: {path} is {describe(value)}, but an .npz file can hold only arrays, "
        "numbers, strings, containers and dataclasses. Use the report's args instead."
    )


def _is_record(kind: Any) -> bool:
    is_named_tuple = isinstance(kind, type) and issubclass(kind, tuple)
    return (
        hasattr(kind, "_fields") if is_named_tuple else dataclasses.is_dataclass(kind)
    )


def _decode(node: list[Any], arrays: Mapping[str, np.ndarray]) -> Any:
    def decode(item: list[Any]) -> Any:
        return _decode(item, arrays)

    match node:
        case ["array", name]:
            return arrays[name]
        case ["key", name, impl]:
            return jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=impl)
        case ["narrow", name, dtype]:
            return arrays[name].astype(jnp.dtype(dtype))
        case ["number", name]:
            return arrays[name].item()
        case ["literal", value]:
            return value
        case ["dtype", name]:
            return jnp.dtype(name)
        case ["tuple", items]:
            return tuple(map(decode, items))
        case ["list", items]:
            return list(map(decode, items))
        case ["dict", pairs]:
            return {decode(key): decode(item) for key, item in pairs}
        case ["function", module, name] if module in _ACTIVATIONS:
            return getattr(sys.modules[module], name)
        case ["record", module, name, fields]:
            return _record(module, name, {key: decode(x) for key, x in fields.items()})
    raise ValueError(f"its layout has an entry of an unknown kind, {node[0]!r}")


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    """Fill in the fields. A file must not make any code run, so nothing is imported."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    if not isinstance(kind, type) or not _is_record(kind):
        raise ValueError(f"it holds a {name}, which the target does not import")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        object.__setattr__(record, field.name, fields[field.name])
    return record
