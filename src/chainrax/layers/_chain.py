"""Layers applied one after another."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, overload

import jax

from chainrax._support.leaves import PyTree
from chainrax._support.paths import Keys
from chainrax.layers._base.entries import as_given, as_layer, is_bare
from chainrax.layers._base.inner_call import call_inner
from chainrax.layers._base.keywords import check_key, check_keywords
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import inside, locate
from chainrax.layers._base.state import refuse_gradient
from chainrax.layers._base.ties import Tie, find_ties, is_of_a_variable, tie_error

_UNSET: Any = object()


class Chain(Layer, init=False):
    """Layers and functions applied in order.

    Entries are given by position, by name, or both (named ones come last). A Chain
    can be indexed by position, name or slice, and iterated over. An entry is a
    `Layer`, a function, or a stateless Flax NNX or Equinox module. `chain(x, key=key)`
    gives each entry that takes a `key`, such as `Dropout`, one of its own. Other
    keywords, such as `mask`, go to the entries that take them.

    Args:
        *entries: Layers and functions.
        strict: Refuse any change of precision at the layers' inputs, outputs and
            gradients, naming the layer. Otherwise a float input is converted to the
            dtype of each layer's parameters.
        **named: More entries, with names. `layers` and `names` are reserved.

    Attributes:
        layers: The entries, as a tuple of pytrees.
        names: For each entry its name or None.

    Raises:
        TypeError: If an entry cannot be called, has state, or is a function that
            captures a layer and so would hide its parameters from training.
        ValueError: If NNX weights are tied, because training would untie them. For a
            layer that stands twice, the error comes when a call is differentiated.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Chain, Dense, flatten
        >>> model = Chain(flatten, head=Dense.init(6, 2, key=jax.random.key(0)))
        >>> model
        Chain(
            flatten,
            head=Dense(weight=float32[6,2], bias=float32[2]),  # 14 parameters
        )  # 14 parameters
        >>> model(jnp.ones((5, 2, 3))).shape
        (5, 2)
        >>> model["head"] is model[-1]
        True
    """

    layers: tuple[Any, ...]
    names: tuple[str | None, ...] = constant()
    strict: bool = constant()
    # Found when the Chain is made, because JAX's copies no longer show them.
    _ties: tuple[Tie, ...] = constant((), kw_only=True)
    _only_calls_entries: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Without fields of its own, a subclass keeps this constructor.
        super().__init_subclass__(
            **{"init": bool(inspect.get_annotations(cls)), **kwargs}
        )

    def __init__(
        self,
        /,
        *entries: Callable[..., Any],
        strict: bool = False,
        layers: Sequence[Any] = _UNSET,
        names: Sequence[str | None] = (),
        _ties: tuple[Tie, ...] = (),
        **named: Callable[..., Any],
    ) -> None:
        if not isinstance(strict, bool) or callable(names):
            raise TypeError(
                "Chain: 'strict' is True or False, and 'names' and 'layers' are "
                "reserved. Give the entry another name."
            )
        if layers is _UNSET:
            names = [None] * len(entries) + list(named)
            _ties = _ties_among([*entries, *named.values()])
            layers = tuple(
                as_layer(entry, f"Chain: layers[{index}]")
                for index, entry in enumerate((*entries, *named.values()))
            )
        elif entries or named or isinstance(layers, Layer):
            raise TypeError(
                "Chain: 'layers' is reserved for the field that holds all entries. "
                "Give the entry another name."
            )
        elif type(layers) in (tuple, list):
            # JAX comes here with a tuple, whose placeholders must pass as they are.
            is_raw = callable if type(layers) is list else is_bare
            repeats = len(set(map(id, layers))) < len(layers)
            if type(layers) is list or (repeats and not _ties):
                _ties = _ties_among(layers)
            layers = tuple(
                as_layer(entry, f"Chain: layers[{index}]") if is_raw(entry) else entry
                for index, entry in enumerate(layers)
            )
            if len(names) != len(layers) and any(names):
                raise ValueError(
                    f"Chain: got {len(layers)} layers for the {len(names)} names "
                    f"{tuple(names)}. Replace both."
                )
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "names", tuple(names) if any(names) else ())
        object.__setattr__(self, "strict", strict)
        object.__setattr__(self, "_ties", _ties)

    def __call__(
        self, x: PyTree, *, key: jax.Array | None = None, **options: object
    ) -> PyTree:
        """Apply the entries. Each that has a parameter `key` gets a key of its own.

        Any other keyword goes to the entries that take it, and some entry must.
        """
        check_keywords(self, options)
        # Until it is trained, a layer may stand twice without harm.
        for tie in self._ties:
            if (second := tie[1][0]) < len(self):
                refuse_gradient(self.layers[second], _tie_error(tie))
        if key is not None:
            check_key(locate(self), key)
        for index, (name, layer) in enumerate(self._items()):
            step = f"layers[{index}]"
            label = f"{step} ({name!r})" if name else step
            with (
                inside("Chain", label, strict=self.strict),
                jax.named_scope(name or step),
            ):
                own = None if key is None else jax.random.fold_in(key, index)
                x = call_inner(layer, x, own, options)
        return x

    def __contains__(self, item: Any) -> bool:
        return item in (self.names if isinstance(item, str) else tuple(self))

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return map(as_given, self.layers)

    @overload
    def __getitem__(self, key: slice) -> Self: ...
    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            start, stop = [
                self._position(k) if isinstance(k, str) else k
                for k in (key.start, key.stop)
            ]
            key = slice(start, stop, key.step)
            ties = _moved(self._ties, range(len(self))[key])
            return self.replace(
                layers=self.layers[key], names=self.names[key], _ties=ties
            )
        return as_given(self.layers[self._position(key)])

    def set(self, key: int | str, entry: Callable[..., Any]) -> Self:
        """A copy with another entry at one position or name.

        Examples:
            >>> import jax, jax.numpy as jnp
            >>> from chainrax.layers import Chain
            >>> Chain(jnp.sin, last=jnp.cos).set("last", jnp.tanh)
            Chain(sin, last=tanh)
        """
        index = self._position(key)
        before, after = self.layers[:index], self.layers[index + 1 :]
        kept = _moved(self._ties, [-1 if k == index else k for k in range(len(self))])
        ties = tuple(sorted({*kept, *_ties_among([*before, entry, *after])}))
        layer = as_layer(entry, f"Chain: layers[{index}]")
        return self.replace(layers=(*before, layer, *after), _ties=ties)

    def _position(self, key: int | str) -> int:
        if isinstance(key, str):
            if key not in self.names:
                known = [name for name in self.names if name]
                raise KeyError(f"Chain has no entry {key!r}; its names are {known}.")
            return self.names.index(key)
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"Chain has {len(self)} entries, so none at index {key}.")
        return key % len(self)

    def _inner_layers(self) -> tuple[PyTree, ...]:
        return self.layers

    def _settings(self) -> dict[str, object]:
        found = super()._settings().items()
        return {n: x for n, x in found if n not in ("names", "strict", "_ties")}

    def _items(self) -> list[tuple[str | None, Any]]:
        return list(zip(self.names or [None] * len(self), self.layers, strict=True))

    def _name_keys(self, keys: Keys) -> Keys:
        """A named entry goes by its name, in place of `layers[i]`."""
        name = self.names[keys[1].idx] if self.names else None
        return (jax.tree_util.GetAttrKey(name), *keys[2:]) if name else keys

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        if not isinstance(self.layers, tuple):
            return [("layers", self.layers)]
        entries = [(name, as_given(layer)) for name, layer in self._items()]
        return [*entries, ("strict", True)] if self.strict else entries


def _ties_among(entries: Sequence[PyTree]) -> tuple[Tie, ...]:
    ties = tuple(sorted(find_ties(entries)))
    for tie in filter(is_of_a_variable, ties):
        raise _tie_error(tie)
    return ties


def _tie_error(tie: Tie) -> ValueError:
    count = max(tie[0][0], tie[1][0]) + 1
    return tie_error("Chain", [f"layers[{index}]" for index in range(count)], tie)


def _moved(ties: tuple[Tie, ...], kept: Sequence[int]) -> tuple[Tie, ...]:
    """The ties that are left if a new Chain has the old entries `kept`, in order."""
    places: dict[tuple[object, str], list[tuple[int, str]]] = {}
    for first, second, kind in ties:
        places.setdefault((first, kind), [first]).append(second)
    left = [
        ([(kept.index(index), path) for index, path in group if index in kept], kind)
        for (_, kind), group in places.items()
    ]
    return tuple(sorted((xs[0], x, kind) for xs, kind in left for x in xs[1:]))
