"""Arrays on their way out of a program, and back into a check."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import Leaf


class Signature(NamedTuple):
    """What tells calls apart, other than the values of their arrays.

    Attributes:
        kind: The settings that may choose other code. Each kind must be checked.
        numbers: Settings that are floats or arrays. There may be no end to these, as
            with a temperature that falls at each step, so they are sampled.
        types: The shapes and dtypes, which are sampled too.
    """

    kind: Hashable
    numbers: Hashable
    types: Hashable


class Origin:
    """All of a call but its arrays. A traced call runs many times from one origin.

    Attributes:
        paths: For each array that is differentiated, its path, by its number.
        alarm: The number of a flag that marks a call which must be kept, if any.
    """

    def __init__(self) -> None:
        self._x64 = jax.enable_x64.value
        self.paths: dict[int, str] = {}
        self.alarm: int | None = None

    def _operands(self, arrays: Sequence[Leaf]) -> list[Leaf]:
        """Note what the arrays are, and return them with keys as their raw data."""
        self._restorers = list(map(_restorer, arrays))
        self._types = tuple((jax.typeof(x).shape, jax.typeof(x).dtype) for x in arrays)
        return [jax.random.key_data(x) if is_key(x) else x for x in arrays]

    def restore(self, arrays: Sequence[np.ndarray]) -> list[Leaf]:
        """Recorded arrays as the kinds of leaf that the program had."""
        with jax.enable_x64(self._x64):
            return [f(x) for f, x in zip(self._restorers, arrays, strict=True)]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """The program's precision, and no strictness that it may have been without."""
        with (
            jax.enable_x64(self._x64),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            np.errstate(all="ignore"),
        ):
            yield


SomeSite = TypeVar("SomeSite", bound=Origin)


@dataclasses.dataclass(frozen=True, eq=False)
class Recording(Generic[SomeSite]):
    """A site, and the arrays that it had once."""

    site: SomeSite
    arrays: Sequence[np.ndarray]

    @functools.cached_property
    def nbytes(self) -> int:
        """The memory that the arrays take."""
        return sum(array.nbytes for array in self.arrays)


def is_key(leaf: Leaf) -> bool:
    """Whether `leaf` is a typed random key, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _restorer(leaf: Leaf) -> Callable[[np.ndarray], Leaf]:
    if not isinstance(leaf, jax.Array):
        is_number = isinstance(leaf, int | float | complex)
        is_number &= not isinstance(leaf, np.generic)
        return lambda array: array.item() if is_number else np.asarray(array)
    if is_key(leaf):
        return functools.partial(
            jax.random.wrap_key_data, impl=jax.random.key_impl(leaf)
        )
    if jax.typeof(leaf).weak_type and not leaf.shape:
        return lambda array: jnp.asarray(array.item())
    return functools.partial(jnp.asarray, dtype=leaf.dtype)
