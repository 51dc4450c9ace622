"""Penalties on any pytree of parameters, with hand-written rules for both modes."""

from chainrax._support.pickles import publish
from chainrax.regularizers._norms import elastic_net, group_lasso, l1, l2
from chainrax.regularizers._selection import mask
from chainrax.regularizers._smoothness import bending_energy, diffusion, total_variation

__all__ = [
    "bending_energy",
    "diffusion",
    "elastic_net",
    "group_lasso",
    "l1",
    "l2",
    "mask",
    "total_variation",
]

publish(__name__)
