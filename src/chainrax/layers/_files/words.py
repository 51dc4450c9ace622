"""The leaves that are stored as text: strings, members of enums, and dtypes."""

import enum

import numpy as np

from chainrax._support.leaves import Leaf


def is_word(leaf: Leaf) -> bool:
    """Whether `leaf` is stored as text. An `IntEnum` is stored as a number too."""
    return isinstance(leaf, str | enum.Enum | np.dtype)


def spell(leaf: str | enum.Enum | np.dtype) -> list[str]:
    """The kind and the text of a word."""
    if isinstance(leaf, enum.Enum):
        # Flags have names such as "READ|WRITE", and the empty one has None.
        return ["enum", leaf.name or ""]
    return ["dtype" if isinstance(leaf, np.dtype) else "string", str(leaf)]


def restore_word(where: str, word: list[str], like: Leaf) -> Leaf:
    """What `spell` was given. Only `like` can supply the class of an enum."""
    kind, text = word
    if word == spell(like):
        return like
    if kind == spell(like)[0]:
        if kind != "enum":
            return np.dtype(text) if kind == "dtype" else text
        members = type(like).__members__
        if text in members:
            return members[text]
        names = text.split("|") if text else []
        if isinstance(like, enum.Flag) and members.keys() >= set(names):
            flags = type(like)(0)
            for name in names:
                flags |= members[name]
            return flags
    raise ValueError(
        f"{where} is the {kind} {text!r} in the file, which cannot take the place of "
        f"{like!r} in the model. Build it as it was saved."
    )
