"""What an assumption gives to be tried."""

from typing import NamedTuple

from chainrax.check._numeric.derivatives import Setup


class Experiment(NamedTuple):
    """A setup in which assumptions hold, the kind of the first, and words for all."""

    setup: Setup
    kind: str = ""
    words: str = ""
