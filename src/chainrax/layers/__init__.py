"""Layers: immutable pytrees that work under plain JAX transforms and Optax."""

from chainrax.layers._adapters import Linen
from chainrax.layers._chain import Chain
from chainrax.layers._dense import Dense, flatten
from chainrax.layers._layer import Layer, constant
from chainrax.layers._precision import astype

__all__ = ["Chain", "Dense", "Layer", "Linen", "astype", "constant", "flatten"]
