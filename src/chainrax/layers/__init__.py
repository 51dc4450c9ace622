"""Layers: immutable pytrees that work under plain JAX transforms and Optax."""

import importlib
from typing import TYPE_CHECKING

from chainrax._support import pickles
from chainrax.layers._base.entries import ForeignModule, Static
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.weight_and_bias import identity
from chainrax.layers._chain import Chain
from chainrax.layers._constants.static_function import StaticFunction
from chainrax.layers._conv import Conv
from chainrax.layers._dense import Dense, flatten
from chainrax.layers._dropout import Dropout
from chainrax.layers._flax import Linen, to_nnx
from chainrax.layers._frozen import Frozen, freeze, frozen_mask, unfreeze
from chainrax.layers._pool import MaxPool, MeanPool
from chainrax.layers._precision import astype
from chainrax.layers._residual import Residual
from chainrax.layers._storage import load, save
from chainrax.layers._transformer import SpatialTransformer
from chainrax.layers._warps import Affine, FreeForm, Projective, ThinPlateSpline

__all__ = [
    "Affine",
    "Chain",
    "Conv",
    "Dense",
    "Dropout",
    "FreeForm",
    "Frozen",
    "Layer",
    "Linen",
    "MaxPool",
    "MeanPool",
    "Projective",
    "Residual",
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

pickles.publish(__name__)
pickles.publish_private(__name__, ForeignModule, Static, StaticFunction, identity)

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> type:
        if name != "_NnxLayer":  # which pickles name, and which is slow to import
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}._base.nnx_module").NnxLayer
