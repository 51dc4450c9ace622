"""From `--arg` to the arguments of a function."""

import ast
import difflib
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._audit import archive
from chainrax._support.leaves import is_differentiable
from chainrax._support.messages import first_line
from chainrax.check import _kinds as kinds
from chainrax.check._discovery import Case
from chainrax.cli._errors import UsageError

_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?::(.+?)\.\.(.+))?")
_FILE = re.compile(r"(.+\.np[yz])(?::(.+))?", re.IGNORECASE)
_KINDS = {"f": "float", "bf": "bfloat", "c": "complex", "i": "int", "u": "uint"}
_DTYPES = ("f16", "bf16", "f32", "f64", "c64", "c128", "i32", "i64", "u8", "bool")


def parse(text: str, rng: np.random.Generator) -> Any:
    """One `--arg`. Arrays are NumPy's, so that 64 bits survive."""
    if match := _FILE.fullmatch(text):
        return _read(Path(match[1]), match[2])
    if match := _SHAPE.fullmatch(re.sub(r"(?<!\d) +| +(?![\d ])", "", text)):
        return _draw(text, match, rng)
    if text == "key":
        return jax.random.key(int(rng.integers(2**31)))
    try:
        value = ast.literal_eval(text)
        leaves = jax.tree.leaves(value)
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(
            f"--arg {text!r} is no shape such as f32[3,4], no Python literal, and no "
            f".npy or .npz file.{_spelling(text)}"
        ) from None
    if not isinstance(value, list) or not any(isinstance(x, float) for x in leaves):
        return value
    is_complex = any(isinstance(leaf, complex) for leaf in leaves)
    try:
        return np.array(value, np.complex64 if is_complex else np.float32)
    except (ValueError, TypeError):
        raise UsageError(
            f"--arg {text!r} is no array: its rows must be numbers, and as long as "
            "each other, as in [[1.0],[2.0]]. For a pytree, write a tuple."
        ) from None


def _spelling(text: str) -> str:
    """The sentence that corrects a mistyped argument, if there is a good guess."""
    shape, _, bounds = text.lower().partition(":")
    match = re.fullmatch(r"([a-z]+\d*)?\W*?([\d ,x;*]*)[])]?", shape)
    if text.lower() in ("true", "false", "none"):
        guess = text.capitalize()
    elif re.fullmatch(r"\[[\d.e+\- ]+\]", text):
        guess = "[" + ",".join(text[1:-1].split()) + "]"
    elif match and (re.search(r"\d", shape) or "[" in shape):
        dtype = re.sub("float|fp", "f", match[1] or "f32").replace("double", "f64")
        dtype = next(iter(difflib.get_close_matches(dtype, _DTYPES, 1)), "f32")
        guess = f"{dtype}[{','.join(re.findall('[0-9]+', match[2]))}]"
        ends = re.findall(r"(?<![\d.])-?\d+(?:\.\d+)?", bounds.replace("..", " "))
        guess += f":{ends[0]}..{ends[1]}" if len(ends) == 2 else ""
    elif text.isidentifier():
        guess = f"'\"{text}\"'"
    else:
        return ""
    return f" Did you mean {guess}?" if guess != text else ""


def refuse_slips(texts: Sequence[str], inputs: Sequence[Any], case: Case) -> None:
    """After a check that did not pass, see whether integers were meant as an array.

    They are a valid argument too, so they are refused only if the call has no float,
    or if the function raises on them and not on the array.
    """
    args = case.make_args()

    def runs(args: Sequence[Any]) -> bool:
        try:
            case.function(*args, **case.options["kwargs"])
        except Exception:
            return False
        return True

    for text, value in zip(texts, inputs, strict=True):
        leaves = jax.tree.leaves(value) if type(value) in (int, tuple, list) else []
        if not leaves or any(type(leaf) is not int for leaf in leaves):
            continue
        meant = str(jax.tree.map(float, value)).replace(" ", "")
        if isinstance(value, tuple):
            meant = f"f32[{','.join(map(str, leaves))}]"
        try:
            array = parse(meant, np.random.default_rng(0))
        except UsageError:
            continue
        mended = [array if arg is value else arg for arg in args]
        has_floats = any(map(is_differentiable, jax.tree.leaves(args)))
        if not has_floats or (not runs(args) and runs(mended)):
            raise UsageError(
                f"--arg {text!r} gives Python integers, but {case.name} needs floats "
                f"there. Did you mean {meant}?"
            )


def _draw(text: str, match: re.Match[str], rng: np.random.Generator) -> np.ndarray:
    try:
        short = re.fullmatch(r"([a-z]+)(\d+)", match[1])
        dtype = jnp.dtype(
            _KINDS.get(short[1], short[1]) + short[2] if short else match[1]
        )
        shape = tuple(map(int, match[2].rstrip(",").split(","))) if match[2] else ()
        if dtype.kind in "iub":
            low, high = (int(match[3]), int(match[4])) if match[3] else (0, 1)
            _require_range(text, dtype, low, high)
            return np.asarray(rng.integers(low, high + 1, shape), dtype)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"{dtype} holds no numbers")
        if match[3]:
            ends = float(match[3]), float(match[4])
            _require_range(text, dtype, *ends)
            parts = rng.uniform(*ends, (2, *shape))
        else:
            parts = rng.standard_normal((2, *shape))
    except MemoryError as error:
        raise UsageError(f"--arg {text!r} does not fit into memory: {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"--arg {text!r} is no shape such as f32[3,4] or i32[5]:0..9 ({error})."
            + _spelling(text)
        ) from None
    return np.asarray(
        parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype
    )


def _require_range(text: str, dtype: np.dtype, low: float, high: float) -> None:
    """A cast would wrap an integer round, and make a float infinite."""
    least, most = 0.0, 1.0
    if dtype.kind != "b":
        limits = jnp.iinfo(dtype) if dtype.kind in "iu" else jnp.finfo(dtype)
        least, most = float(limits.min), float(limits.max)
    if not least <= min(low, high) <= max(low, high) <= most:
        raise UsageError(
            f"--arg {text!r} asks for numbers that {dtype} cannot hold. Its range is "
            f"{least:.10g}..{most:.10g}."
        )


class Archive(dict[str, np.ndarray]):
    """The arrays of an `.npz` file."""


def _read(path: Path, name: str | None) -> Any:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            is_single = isinstance(content, np.ndarray)
            names = [""] if is_single else content.files
            wanted = [key for key in names if name in (None, key)]
            arrays = {key: content if is_single else content[key] for key in wanted}
    except Exception as error:
        raise UsageError(
            f"cannot read {path} (pickles are never loaded): {first_line(error)}"
        ) from None
    if name is not None and name not in names:
        raise UsageError(f"{path} has no array {name!r}; it has {names}.")
    for key, array in arrays.items():
        if key == archive.LAYOUT:
            continue
        if isinstance(array, np.ndarray) and array.dtype == "V2":
            # NumPy stores bfloat16 as two raw bytes, and `jnp.load` reads them so too.
            arrays[key] = array.view(jnp.bfloat16)
            continue
        if (
            not isinstance(array, np.ndarray)
            or array.dtype.kind not in "fciub"
            or array.itemsize > 8 * (1 + (array.dtype.kind == "c"))
        ):
            raise UsageError(
                f"{path} holds something other than JAX's numbers"
                + (f" at {key!r}." if key else ".")
                + (f" Take one array with {path}:NAME." if len(arrays) > 1 else "")
            )
        arrays[key] = array.astype(array.dtype.newbyteorder("="))
    return arrays[name or ""] if is_single or name else Archive(arrays)


def arguments_for(function: kinds.Function, inputs: Sequence[Any]) -> archive.Saved:
    """Spread each archive that holds arguments, and check the count.

    Raises:
        TypeError: If the function does not take that many.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:
        signature = inspect.signature(lambda *args: None)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    fixed: list[str] = []
    for value in inputs:
        if not isinstance(value, Archive):
            args.append(value)
            continue
        if archive.LAYOUT in value:
            try:
                saved = archive.read(value)
            except (ValueError, LookupError) as error:
                raise TypeError(f"the saved inputs cannot be read: {error}") from None
            args, kwargs, fixed = [*args, *saved.args], {**saved.kwargs}, [*saved.fixed]
            continue
        numbered = [f"arr_{index}" for index in range(len(value))]
        named = list(signature.parameters)[len(args) : len(args) + len(value)]
        order = next(
            (names for names in (numbered, named) if set(names) == set(value)), None
        )
        args += [value[name] for name in order] if order else [dict(value)]
    signature.bind(*args, **kwargs)
    if kinds.is_rule(function):
        fixed += kinds.without_tangent(function, args)
    return archive.Saved(args, kwargs, fixed)


def needs_x64(inputs: Sequence[Any]) -> bool:
    """Whether an input is in double precision."""
    leaves = jax.tree.leaves([dict(x) if isinstance(x, Archive) else x for x in inputs])
    return any(
        isinstance(x, np.ndarray) and x.dtype in (np.float64, np.complex128)
        for x in leaves
    )
