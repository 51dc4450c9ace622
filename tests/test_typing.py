"""What `mypy --strict` makes of a user's program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import jax
import jax.numpy as jnp

import chainrax as cr
from chainrax import Tangent, layers
from chainrax import Tangnet  # wrong
from chainrax.check import check_rule  # wrong


class Power(layers.Layer):
    scale: jax.Array
    exponent: int = layers.constant(2)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * x**self.exponent


cubic: Power = Power(jnp.ones(3)).replace(exponent=3)
Power(jnp.ones(3), exponent="3")  # wrong
is_right: bool = cr.check_rrule(cubic, jnp.ones(3)).ok
cr.test_rule(cubic, jnp.ones(3))  # wrong
"""


@pytest.mark.slow
def test_mypy_flags_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "."],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(Path(__file__).parents[1] / "src")},
        capture_output=True,
        text=True,
    )
    errors = [line for line in result.stdout.splitlines() if ": error:" in line]
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert {int(error.split(":")[1]) for error in errors} == {
        number for number, line in lines if line.endswith("# wrong")
    }, result.stdout + result.stderr
