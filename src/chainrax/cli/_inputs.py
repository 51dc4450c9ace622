"""From `--arg` to the arguments of a function."""

import ast
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.messages import first_line
from chainrax.cli._errors import UsageError

_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?::(.+?)\.\.(.+))?")
_FILE = re.compile(r"(.+\.np[yz])(?::(.+))?", re.IGNORECASE)
_KINDS = {"f": "float", "bf": "bfloat", "c": "complex", "i": "int", "u": "uint"}


def parse(text: str, rng: np.random.Generator) -> Any:
    """One `--arg`. Arrays are NumPy's, so that 64 bits survive."""
    if match := _FILE.fullmatch(text):
        return _read(Path(match[1]), match[2])
    if match := _SHAPE.fullmatch(text.replace(" ", "")):
        return _draw(text, match, rng)
    if text == "key":
        return jax.random.key(int(rng.integers(2**31)))
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise UsageError(
            f"--arg {text!r} is no shape such as f32[3,4], no Python literal, and no "
            ".npy or .npz file."
        ) from None
    return np.array(value, np.float32) if _is_numbers(value) else value


def _is_numbers(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return isinstance(value, list) and any(isinstance(leaf, float) for leaf in leaves)


def _draw(text: str, match: re.Match[str], rng: np.random.Generator) -> np.ndarray:
    try:
        short = re.fullmatch(r"([a-z]+)(\d+)", match[1])
        dtype = jnp.dtype(
            _KINDS.get(short[1], short[1]) + short[2] if short else match[1]
        )
        shape = tuple(map(int, match[2].rstrip(",").split(","))) if match[2] else ()
        if dtype.kind in "iub":
            low, high = (int(match[3]), int(match[4])) if match[3] else (0, 1)
            return np.asarray(rng.integers(low, high + 1, shape), dtype)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"{dtype} holds no numbers")
        if match[3]:
            parts = rng.uniform(float(match[3]), float(match[4]), (2, *shape))
        else:
            parts = rng.standard_normal((2, *shape))
    except (TypeError, ValueError, MemoryError, OverflowError) as error:
        raise UsageError(
            f"--arg {text!r} is no shape such as f32[3,4] or i32[5]:0..9 ({error})."
        ) from None
    return np.asarray(
        parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype
    )


class Archive(dict[str, np.ndarray]):
    """The arrays of an `.npz` file."""


def _read(path: Path, name: str | None) -> Any:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            is_single = isinstance(content, np.ndarray)
            arrays = {"": content} if is_single else dict(content)
    except Exception as error:
        raise UsageError(
            f"cannot read {path} (pickles are never loaded): {first_line(error)}"
        ) from None
    for key, array in arrays.items():
        if (
            not isinstance(array, np.ndarray)
            or array.dtype.kind not in "fciub"
            or array.itemsize > 8 * (1 + (array.dtype.kind == "c"))
        ):
            raise UsageError(
                f"{path} holds something other than JAX's numbers at {key!r}."
            )
        arrays[key] = array.astype(array.dtype.newbyteorder("="))
    if name is not None and name not in arrays:
        raise UsageError(f"{path} has no array {name!r}; it has {list(arrays)}.")
    return arrays[name or ""] if is_single or name else Archive(arrays)


def arguments_for(function: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Spread each archive that holds arguments, and check the count.

    Raises:
        TypeError: If the function does not take that many.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:
        signature = inspect.signature(lambda *args: None)
    args: list[Any] = []
    for value in inputs:
        if not isinstance(value, Archive):
            args.append(value)
            continue
        numbered = [f"arr_{index}" for index in range(len(value))]
        named = list(signature.parameters)[len(args) : len(args) + len(value)]
        order = next(
            (names for names in (numbered, named) if set(names) == set(value)), None
        )
        args += [value[name] for name in order] if order else [dict(value)]
    signature.bind(*args)
    return tuple(args)


def needs_x64(inputs: Sequence[Any]) -> bool:
    """Whether an input is in double precision."""
    leaves = jax.tree.leaves([dict(x) if isinstance(x, Archive) else x for x in inputs])
    return any(
        isinstance(x, np.ndarray) and x.dtype in (np.float64, np.complex128)
        for x in leaves
    )
