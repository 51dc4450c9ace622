"""Saving and loading a model."""

import collections
import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from chainrax._support.leaves import Leaf, PyTree
from chainrax._support.messages import describe
from chainrax._support.parameters import is_interpolant
from chainrax._support.paths import leaf_names, leaf_paths
from chainrax.layers._base.nodes import map_nodes
from chainrax.layers._files import arrays, constants
from chainrax.layers._files.file_format import Reader, write
from chainrax.layers._files.replacing import replacing
from chainrax.layers._files.words import is_word, restore_word, spell
from chainrax.layers._frozen import without_frozen
from chainrax.layers._transformer import SpatialTransformer

Tree = TypeVar("Tree")

_AXES = (".origin", ".spacing", ".points")


def save(path: str | os.PathLike[str], model: PyTree) -> None:
    """Write any pytree to a file, atomically.

    The file holds the leaves, and the arrays inside functions and callable objects. Of
    other constants and of functions it holds enough for `load` to tell whether it was
    given the same. For that, a function that only does arithmetic is called twice on a
    small array.

    Raises:
        TypeError: For a leaf that would be lost, such as a non-pytree object.
        OSError: If `path` exists and is no regular file.

    Examples:
        >>> import jax, pathlib, tempfile
        >>> from chainrax.layers import Dense, load, save
        >>> trained, fresh = (Dense.init(3, 2, key=jax.random.key(k)) for k in (0, 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(file := pathlib.Path(folder, "model.msgpack"), trained)
        ...     bool((load(file, fresh).weight == trained.weight).all())
        True
    """
    _check_path("save", path)
    bare = _without_axes(model)
    by_path = _by_path(bare)
    stored = {
        name: leaf
        for name, leaf in by_path.items()
        if arrays.is_stored(leaf) or not (callable(leaf) or is_word(leaf))
    }
    for name, spline in _splines(model).items():
        stored |= {name + suffix: axis for suffix, axis in spline._axes().items()}
    leaves = {name: arrays.to_host(name, leaf) for name, leaf in stored.items()}
    notes, held = constants.record(model)
    if not leaves and not held:
        raise TypeError(
            f"save: expected a pytree of arrays, but got {describe(model)} with none."
        )
    notes |= {
        "names": _names(bare, by_path),
        "weak": [name for name, leaf in stored.items() if arrays.is_weak(leaf)],
        "words": {name: spell(x) for name, x in by_path.items() if is_word(x)},
    }
    with replacing(path) as file:
        write(file, leaves, held, notes)


def load(
    path: str | os.PathLike[str], like: Tree, *, check_constants: bool = True
) -> Tree:
    """Read what `save` wrote into the structure of `like`. Nothing is unpickled.

    Args:
        path: The file.
        like: A model of the same structure, shapes, dtypes, constants and functions.
            One from `jax.eval_shape` will do. Each array gets the sharding that it has
            here. It comes back as a NumPy array if it is one here, or if JAX would cut
            it from 64 bits to 32.
        check_constants: If false, the constants and functions of `like` are taken as
            they are, as for fine-tuning with another rate of dropout.

    Raises:
        ValueError: If the file is damaged, or the result would not compute what the
            saved model did. It names the file and the part that differs.

    Examples:
        >>> import jax, pathlib, tempfile
        >>> from chainrax.layers import Dense, load, save
        >>> build = lambda: Dense.init(3, 2, key=jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(file := pathlib.Path(folder, "model.msgpack"), build())
        ...     load(file, jax.eval_shape(build))
        Dense(weight=float32[3,2], bias=float32[2])  # 8 parameters
    """
    _check_path("load", path)
    where = f"load: {path}"
    with open(path, "rb") as file:
        reader = Reader(where, file if file.seekable() else io.BytesIO(file.read()))
        has_notes = reader.version > 1
        if not has_notes:
            like = _with_first_defaults(like, reader)
        splines, bare = _splines(like), _without_axes(like)
        axes = {
            name: _stored_axes(where, reader, name, x) for name, x in splines.items()
        }
        wanted = _by_path(bare)
        _check_names(where, reader, bare, wanted)
        apart = {name + suffix for name in axes for suffix in axes[name]}
        _check_leaves(where, reader, wanted, apart, has_notes and check_constants)
        if has_notes and check_constants:
            bare = constants.held_to(where, reader, bare)
            wanted = _by_path(bare)  # A function among the leaves may be a new one.
        leaves = _read_leaves(where, reader, wanted)
        loaded = jax.tree.unflatten(jax.tree.structure(bare), leaves)

        def with_axes(name: str, spline: Any) -> Any:
            stored = {suffix: reader.read(name + suffix) for suffix in axes[name]}
            return splines[name]._restored(
                f"{where}: {name}", spline, stored, complete=has_notes
            )

        return _map_splines(with_axes, loaded)


def _check_path(where: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"{where} expects a path first, but got a {type(path).__name__}. The order "
            f"is {where}(path, model)."
        )


def _by_path(model: PyTree) -> dict[str, Leaf]:
    """Freezing does not change a path, so it may differ between saving and loading."""
    thawed = without_frozen(model)
    paths = leaf_paths(thawed, "model")
    for name, count in collections.Counter(paths).most_common(1):
        if count > 1:
            raise TypeError(
                f"{count} leaves have the path {name}, so a file cannot tell them "
                "apart. Give their keys different reprs."
            )
    return dict(zip(paths, jax.tree.leaves(thawed), strict=True))


def _names(model: PyTree, by_path: dict[str, Leaf]) -> dict[str, str]:
    pairs = zip(leaf_names(model, "model"), by_path, strict=True)
    # The name of a leaf in a box is only the start of its path.
    return {name: path for name, path in pairs if not path.startswith(name)}


def _splines(model: PyTree) -> dict[str, Any]:
    """The interpolants by their paths. Their axes are stored, but may be no leaves."""
    nodes = jax.tree.leaves_with_path(without_frozen(model), is_interpolant)
    return {
        f"model{jax.tree_util.keystr(keys)}": node
        for keys, node in nodes
        if is_interpolant(node)
    }


def _map_splines(change: Callable[[str, Any], Any], model: Tree) -> Tree:
    paths = iter(_splines(model))
    return map_nodes(lambda spline: change(next(paths), spline), model, is_interpolant)


def _without_axes(model: Tree) -> Tree:
    return map_nodes(lambda spline: spline._without_axes(), model, is_interpolant)


def _stored_axes(where: str, reader: Reader, path: str, spline: Any) -> list[str]:
    """What the file has of a spline's axes, by the rest of each path."""
    starts = tuple(path + axis for axis in _AXES)
    names = [name for name in reader.leaves if name.startswith(starts)]
    for name in names:
        if max(reader.leaves[name].shape, default=1) > spline.coefficients.size + 64:
            raise ValueError(
                f"{where}: {name} has shape {reader.leaves[name].shape} in the file, "
                f"which is too large for {spline}. Build it as it was saved."
            )
    return [name.removeprefix(path) for name in names]


def _with_first_defaults(like: Tree, reader: Reader) -> Tree:
    """Give the options that are left open the meaning that they had for format 1."""

    def of_spline(path: str, spline: Any) -> Any:
        return spline._with_first_defaults(has_fill=f"{path}.fill" in reader.leaves)

    def of_transformers(tree: PyTree) -> PyTree:
        return map_nodes(
            lambda layer: layer.replace(
                localizer=of_transformers(layer.localizer)
            )._with_first_defaults(),
            tree,
            lambda node: isinstance(node, SpatialTransformer),
        )

    return of_transformers(_map_splines(of_spline, like))


def _check_names(
    where: str, reader: Reader, like: PyTree, wanted: dict[str, Leaf]
) -> None:
    stored = reader.notes["names"]
    for name, place in _names(like, wanted).items():
        if stored.get(name, place) != place:
            raise ValueError(
                f"{where} has another structure: {name} is {stored[name]} in the "
                f"file, but {place} in the model. Order the Chain as it was saved."
            )


def _check_leaves(
    where: str, reader: Reader, wanted: dict[str, Leaf], axes: set[str], words: bool
) -> None:
    """Refuse from the table of contents alone, before any array is read."""
    numbers = [name for name, leaf in wanted.items() if arrays.is_stored(leaf)]
    missing = [name for name in numbers if name not in reader.leaves]
    extra = reader.leaves.keys() - axes - set(numbers)
    if words:
        stored = reader.notes["words"].keys() - reader.leaves.keys()
        ours = {n for n, x in wanted.items() if is_word(x) and not arrays.is_stored(x)}
        missing, extra = missing + sorted(ours - stored), extra | (stored - ours)
    if missing or extra:
        problems = [f"it has no {name}" for name in missing[:1]]
        problems += [f"it has {x}, which the model lacks" for x in sorted(extra)[:1]]
        raise ValueError(
            f"{where} has another structure: {', and '.join(problems)}. Build the "
            "model as it was when it was saved."
        )
    for name in numbers:
        arrays.check_fit(f"{where}: {name}", reader.leaves[name], wanted[name])


def _read_leaves(where: str, reader: Reader, wanted: dict[str, Leaf]) -> list[Leaf]:
    words, weak = reader.notes.get("words", {}), set(reader.notes.get("weak", ()))

    def read(name: str, like: Leaf) -> Leaf:
        if is_word(like) and name in words:
            return restore_word(f"{where}: {name}", words[name], like)
        if not arrays.is_stored(like):
            return like
        is_weak = name in weak if reader.version > 1 else None
        return arrays.restore(f"{where}: {name}", reader.read(name), like, weak=is_weak)

    return [read(name, like) for name, like in wanted.items()]
