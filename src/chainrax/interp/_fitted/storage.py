"""An interpolant's frame as named arrays, for `layers.save`, Flax and pickles."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax.interp._fitted.frame import Frame, check_units
from chainrax.interp._fitted.held import Constant, Sealed, hold, plain
from chainrax.interp._uneven.points import check_order

_PARTS = ("held", "probe")


def arrays_of(frame: Frame) -> dict[str, Any]:
    """The arrays by the ends of their paths.

    Sealed ones stay as they are, because in an optimizer's state they are no positions.
    """
    arrays: dict[str, Any] = {}
    for name, held in frame.named().items():
        if isinstance(held, Sealed):
            arrays |= {f"{name}.{part}": getattr(held, part) for part in _PARTS}
        else:
            arrays[name] = plain(held)
    # The state of a masked optimizer has an empty node for each leaf that it skips.
    return {name: x for name, x in arrays.items() if jax.tree.leaves(x)}


def restored(
    where: str,
    like: Frame,
    is_trainable: bool,
    lengths: Mapping[str, int],
    stored: Mapping[str, np.ndarray],
    complete: bool,
) -> Frame:
    """The frame of which `arrays_of` was stored, trainable if `like` is.

    `lengths` has each array that a frame may have. A file that is not `complete` left
    out constants.
    """
    own, left, found = like.named(), dict(stored), {}
    for name, length in lengths.items():
        held: Any = own.get(name)
        if name in left:
            value: np.ndarray | Sealed = left.pop(name)
        elif all(f"{name}.{part}" in left for part in _PARTS):
            value = Sealed(*(jnp.asarray(left.pop(f"{name}.{p}")) for p in _PARTS))
        else:
            is_empty = not arrays_of(Frame(held, None, None))
            is_kept = is_empty or not (complete or is_trainable)
            if not is_kept and name.startswith(".points"):
                raise ValueError(f"{where} has no {name[1:]}, which the model has.")
            if not is_kept and not complete:
                raise ValueError(f"{where} has no {name[1:]} to train.")
            found[name] = held if is_kept else None
            continue
        expected = (length,) if held is None else _shape(held)
        if _shape(value) != expected:
            raise ValueError(
                f"{where}{name} has shape {_shape(value)} in the file, but {expected} "
                "in the model. Build it as it was saved."
            )
        found[name] = _leaf(value, held) if is_trainable else hold(value)
    if left:
        raise ValueError(f"{where} has {min(left)[1:]}, which the model lacks.")
    if (found[".origin"] is None) != (found[".spacing"] is None):
        raise ValueError(f"{where} has only one of an origin and a spacing.")
    _check_constants(where, found)
    points = like.points and tuple(
        found.get(f".points[{k}]") for k in range(len(like.points))
    )
    return Frame(found[".origin"], found[".spacing"], points)


def _shape(held: Any) -> tuple[int, ...]:
    return np.shape(held.probe if isinstance(held, Sealed) else plain(held))


def _leaf(stored: np.ndarray | Sealed, like: Any) -> np.ndarray | jax.Array:
    """A trainable leaf. Version 0.1 stored those in the data's dtype."""
    array = np.asarray(plain(stored))
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(getattr(like, "dtype", array.dtype))
    return array if isinstance(like, np.ndarray) else jnp.asarray(array)


def _check_constants(where: str, found: dict[str, Any]) -> None:
    known = {name: x.values for name, x in found.items() if isinstance(x, Constant)}
    try:
        if {".origin", ".spacing"} <= known.keys():
            check_units(where, known[".origin"], known[".spacing"])
        for name in known.keys() - {".origin", ".spacing"}:
            check_order(where, name[1:], known[name])
    except ValueError as error:
        raise ValueError(
            f"{error} If the file holds an optimizer's state for trainable axes, "
            "build the model with .scale(trainable=True)."
        ) from None
