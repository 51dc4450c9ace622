"""Layers: immutable pytrees that work under plain JAX transforms and Optax."""

from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._chain import Chain
from chainrax.layers._conv import Conv
from chainrax.layers._dense import Dense, flatten
from chainrax.layers._flax import Linen, to_nnx
from chainrax.layers._frozen import Frozen, freeze, frozen_mask, unfreeze
from chainrax.layers._pool import MaxPool, MeanPool
from chainrax.layers._precision import astype
from chainrax.layers._storage import load, save
from chainrax.layers._transformer import SpatialTransformer
from chainrax.layers._warps import Affine, FreeForm, Projective, ThinPlateSpline

__all__ = [
    "Affine",
    "Chain",
    "Conv",
    "Dense",
    "FreeForm",
    "Frozen",
    "Layer",
    "Linen",
    "MaxPool",
    "MeanPool",
    "Projective",
    "SpatialTransformer",
    "ThinPlateSpline",
    "astype",
    "constant",
    "flatten",
    "freeze",
    "frozen_mask",
    "load",
    "save",
    "to_nnx",
    "unfreeze",
]
