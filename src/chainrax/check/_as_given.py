"""Running a rule once, in the user's own precision."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from chainrax._support.messages import first_line
from chainrax.check import _contract
from chainrax.check._problem import Problem, epsilon
from chainrax.check._report import Finding
from chainrax.check._value import Value
from chainrax.rules import RuleError


class AsGiven:
    """One call of a rule, with no widening.

    Attributes:
        seeds: The cotangents, or in forward mode the tangents, that the rule gets.
        paths: What each result belongs to.
        eps: The spacing of the coarsest dtype among inputs and outputs.
        values: The rule's value, once `check` has run.
        results: Its cotangents or tangents; None if it cannot run at all.
    """

    def __init__(
        self,
        problem: Problem,
        value: Value,
        vectors: list[np.ndarray],
        *,
        reverse: bool,
    ) -> None:
        self._problem, self._value, self._reverse = problem, value, reverse
        self.mode = problem.pull if reverse else problem.push
        models = value.outputs if reverse else problem.point
        self.seeds = [
            vector.reshape(model.shape).astype(model.dtype)
            for vector, model in zip(vectors, models, strict=True)
        ]
        self.paths = [leaf.path for leaf in problem.leaves] if reverse else value.paths
        self.eps = max(epsilon(x.dtype) for x in (*problem.point, *value.outputs))
        self.values: Any = None
        self.results: Any = None

    def check(self) -> Iterator[Finding | str]:
        """The rule must run, also under jit and vmap, and give sound tangents."""
        problem, jit_error = self._problem, None
        try:
            outcome = jax.jit(self.mode)(problem.point, self.seeds)
            self.values, self.results = jax.block_until_ready(outcome)
        except Exception as error:
            jit_error = error
        if jit_error is not None:
            yield self._run_eagerly(jit_error)
        if self.results is None:
            return
        yield from self._check_results()
        if jit_error is None:
            yield from _contract.check_vmap(
                problem, self.mode, self.seeds, self.results, self.eps
            )

    def _run_eagerly(self, jit_error: Exception) -> Finding | str:
        """Tell a rule that is broken from one that only jit refuses."""
        try:
            self.values, self.results = self.mode(self._problem.point, self.seeds)
        except RuleError as error:
            path = self._problem.own_path(error.path)
            if path and isinstance(error, NotImplementedError):
                raise
            return Finding("fail", "contract", path or error.path, str(error))
        except Exception as error:
            return Finding("fail", "crash", "", f"the rule raised {first_line(error)}")
        if not self._value.traces:
            return "The function itself does not work under jit."
        message = f"the rule does not work under jit: {first_line(jit_error)}"
        return Finding("fail", "jit", "", message)

    def _check_results(self) -> Iterator[Finding]:
        problem, value = self._problem, self._value
        primals = problem.point if self._reverse else value.outputs
        what = "cotangent" if self._reverse else "tangent"
        # An infinity among these excuses a NaN.
        sources = [value.vector()]
        sources += [] if self._reverse else [leaf.values for leaf in problem.leaves]
        is_finite = all(np.isfinite(array).all() for array in sources)
        for finding in _contract.check_results(self.paths, primals, self.results, what):
            if is_finite or finding.kind != "nan":
                yield finding
