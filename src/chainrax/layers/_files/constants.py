"""Recording a model's constants and functions, and holding another model to them."""

import functools
import hashlib
import math
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import Leaf, PyTree, is_inexact
from chainrax._support.messages import name_of
from chainrax.layers._base.nodes import is_leaf
from chainrax.layers._constants.captures import function_name, is_importable, is_library
from chainrax.layers._constants.substitution import substituted
from chainrax.layers._files.arrays import is_weak, restore, stored_type, to_host
from chainrax.layers._files.code import digest, read_code
from chainrax.layers._files.file_format import Reader
from chainrax.layers._files.parts import Part, find_parts, is_own_code, own_methods
from chainrax.layers._files.probe import Probe, first_probe, is_harmless, probe
from chainrax.layers._frozen import without_frozen


class Code(NamedTuple):
    """What a file keeps of a function or of an object's class.

    Attributes:
        form: Equal for equal code, apart from the `numbers` written in it.
        probe: Its place in the file's list of probes, if it could be called.
    """

    name: str
    form: str
    numbers: list[float]
    probe: int | None = None


def record(model: PyTree) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The notes on a model's parts, and the arrays that they name."""
    entries: dict[str, list[object]] = {}
    arrays: dict[str, np.ndarray] = {}
    probes: list[Probe] = []
    probe_of: dict[int, int | None] = {}

    def number_of_probe(part: Part) -> int | None:
        # What a function refers to is seldom a function of the model's one array.
        if part.in_code:
            return None
        if id(part.value) not in probe_of:
            inner = _parts_if_callable(part.value)
            found = None if inner is None else first_probe(part.value, inner)
            probe_of[id(part.value)] = len(probes) if found else None
            probes.extend([found] if found else [])
        return probe_of[id(part.value)]

    for path, part in find_parts(without_frozen(model), "model").items():
        kind, value = part.kind, part.value
        if kind == "array":
            array = to_host(path, value)
            content = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
            name = digest((array.shape, str(array.dtype), content))
            arrays[name], value = array, [name, is_weak(value)]
        elif kind in ("function", "object"):
            value = _code_of(part)._replace(probe=number_of_probe(part))
        entries[path] = [kind, None if kind == "unknown" else value]
    return {"parts": entries, "probes": probes}, arrays


def _parts_if_callable(value: Any) -> list[Part] | None:
    """The parts of something that it is safe, and of use, to call."""
    if not callable(value) or isinstance(value, type):
        return None
    # A layer with weights is not worth its cost, and a library's is known by its name.
    if not is_leaf(value) and (is_library(type(value)) or jax.tree.leaves(value)):
        return None
    parts = list(find_parts(value, "", with_leaves=True).values())
    return parts if is_harmless(parts) else None


def _code_of(part: Part) -> Code:
    value = part.value
    if is_own_code(value):
        code = read_code(value.__code__)
        return Code(function_name(value), code.form, list(code.numbers))
    if isinstance(value, functools.partial) and part.kind == "function":
        form = f"partial {len(value.args)} {sorted(value.keywords)}"
        return Code(function_name(value), form, [])
    if part.kind == "function" or hasattr(value, "__name__"):
        name = name_of(value)
        return Code(name, "method" if part.is_wrapper else name, [])
    # A class may be renamed or moved. It is then known by its base and its methods.
    kind = type(value)
    base = next(filter(is_library, kind.__mro__)).__name__ if callable(value) else ""
    forms = [read_code(x.__code__).form for x in own_methods(kind).values()]
    return Code(kind.__name__, digest((base, sorted(forms))), [])


def held_to(where: str, reader: Reader, like: PyTree) -> PyTree:
    """`like`, with the saved arrays in its functions and objects.

    Raises:
        ValueError: If it still would not compute what the saved model did.
    """
    comparison = _Comparison(reader, like, exact=True)
    if not comparison.differences:
        return like
    if comparison.replacements:
        new = {
            id(old): restore(f"{where}: {path}", reader.read(name), old, weak=weak)
            for path, (old, name, weak) in comparison.replacements.items()
        }
        like = substituted(like, new)
    # A global array is not ours to replace, and another machine may round it otherwise.
    if differences := _Comparison(reader, like, exact=False).differences:
        raise ValueError(
            f"{where}: {differences[0]}. Build the model as it was saved, or pass "
            "check_constants=False to take only the leaves from the file."
        )
    return like


class _Comparison:
    """The differences at the paths that both models have.

    An upgrade adds and removes attributes, so a path on one side alone says nothing.
    A missing entry shows in the length of its container, or as None.
    """

    def __init__(self, reader: Reader, like: PyTree, *, exact: bool) -> None:
        self._reader, self._exact = reader, exact
        self.replacements: dict[str, tuple[Leaf, str, bool]] = {}
        # Below these paths the code may differ, and below those anything.
        self._same_values: set[str] = set()
        self._rewritten: set[str] = set()
        self._symptoms: list[str] = []
        causes = list(self._causes(find_parts(without_frozen(like), "model")))
        self.differences = causes + self._symptoms

    def _causes(self, parts: dict[str, Part]) -> Iterator[str]:
        saved = self._reader.notes["parts"]
        for path, part in parts.items():
            for below in self._same_values, self._rewritten:
                if part.owner in below:
                    below.add(path)
            if path not in saved or path in self._rewritten:
                continue
            kind, old = saved[path]
            if {kind, part.kind} <= {"function", "object"}:
                is_same = self._same_code(path, Code(*old), part)
            elif kind != part.kind:
                # Settings may move from a namespace to a class of their own.
                is_same = {kind, part.kind} == {"object", "unknown"}
            elif kind == "array":
                is_same = self._same_array(path, part.value, *old)
            else:
                is_same = kind == "unknown" or _same_value(old, part.value)
            if not is_same:
                yield self._sentence(path, kind, old, part)

    def _same_code(self, path: str, old: Code, part: Part) -> bool:
        new, value = _code_of(part), part.value
        # A class may be edited, and a script's function may be installed since.
        by_name = part.kind == "object" or (":" in old.form) != (":" in new.form)
        is_alike = old.form == new.form or (by_name and old.name == new.name)
        is_known = is_alike and is_importable(value) and is_library(value)
        verdict = None if is_known else self._same_outputs(old, value)
        if verdict:
            (self._same_values if is_alike else self._rewritten).add(path)
        elif verdict is False and is_alike:  # A part inside it may tell why.
            self._symptoms.append(f"{path} gives other values than the saved function")
        if is_alike:
            return old.form != new.form or _same_value(old.numbers, new.numbers)
        if verdict is not None:
            return verdict
        pythons = {form.partition(":")[0] for form in (old.form, new.form)}
        is_upgraded = ":" in old.form and ":" in new.form and len(pythons) == 2
        # Classes are edited all the time, and their old files must go on loading.
        return is_upgraded or part.is_method or path in self._same_values

    def _same_outputs(self, old: Code, function: Any) -> bool | None:
        """None if that cannot be tried."""
        if old.probe is None or _parts_if_callable(function) is None:
            return None
        saved = Probe(*self._reader.notes["probes"][old.probe])
        found = probe(function, saved.shape)
        return found is not None and saved.agrees_with(found)

    def _same_array(self, path: str, held: Leaf, name: str, weak: bool) -> bool:
        stored, (shape, dtype) = self._reader.extras[name], stored_type(held)
        if stored.shape != shape:
            return False
        # `jax.eval_shape` leaves a tracer in a closure.
        if not is_tracer(held) and not isinstance(held, jax.ShapeDtypeStruct):
            old, new = self._reader.read(name), to_host(path, held)
            is_typed_alike = weak == is_weak(held) or not self._exact
            if is_typed_alike and _is_close(old, new, exact=self._exact):
                return True
        if stored.dtype == dtype:
            self.replacements[path] = held, name, weak
        return False

    def _sentence(self, path: str, kind: str, old: Any, part: Part) -> str:
        if kind == "array":
            stored = self._reader.extras[old[0]]
            old = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
        is_code = part.kind in ("function", "object")
        before = _show(kind, old)
        now = _show(part.kind, _code_of(part) if is_code else part.value)
        if before != now:
            return f"{path} is {before} in the file, but {now} in the model"
        if is_code:
            return f"{path}, {now}, is not the code that was saved"
        return f"{path} has other values in the file than in the model"


def _show(kind: str, value: Any) -> str:
    if kind in ("function", "object"):
        return f"{'a' if kind == 'object' else 'the function'} {value[0]}"
    if kind == "array":
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    if kind == "length":
        return f"of length {value}"
    return "an object" if kind == "unknown" else reprlib.repr(value)


def _same_value(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same_value, old, new))
    if isinstance(old, float) and isinstance(new, float):
        # Another machine's `exp` may differ in the last bit.
        return math.isclose(old, new, rel_tol=1e-15) or (old != old and new != new)
    return bool(old == new)


def _is_close(old: np.ndarray, new: np.ndarray, *, exact: bool) -> bool:
    if old.dtype == new.dtype and old.tobytes() == new.tobytes():
        return True
    if exact or not (is_inexact(old) and is_inexact(new)):
        return not exact and np.array_equal(old, new)
    tolerance = 4 * max(float(jnp.finfo(x.dtype).eps) for x in (old, new))
    old, new = old.astype(np.complex128), new.astype(np.complex128)
    floor = tolerance * min(1.0, np.abs(np.nan_to_num(old)).max(initial=0))
    return np.allclose(old, new, tolerance, floor, equal_nan=True)
