"""The value and gradient of `l2`, beside autodiff of a sum of squares."""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness
from chainrax.layers import Chain, Dense
from chainrax.regularizers import l2


def by_autodiff(model: Chain) -> Any:
    return sum(jnp.sum(layer.weight**2) for layer in model)


def main() -> None:
    options, rows = harness.parse(__doc__), []
    for depth, width in [(4, 1024), (100, 64)]:
        if options.k in (case := f"{depth} layers of {width}"):
            keys = jax.random.split(jax.random.key(0), depth)
            model = Chain(*(Dense.init(width, width, key=key) for key in keys))
            found = {
                name: harness.compiled(jax.value_and_grad(function), model)
                for name, function in [("l2", l2), ("autodiff", by_autodiff)]
            }
            harness.confirm(case, found["l2"].run(), found["autodiff"].run())
            rows += harness.measure(case, found, 10 * options.repeats)
    harness.report("l2", options, rows)


if __name__ == "__main__":
    main()
