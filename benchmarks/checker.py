"""The checker's verdicts and cost, beside `check_grads` and PyTorch's `gradcheck`."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

import chainrax as cr
from benchmarks import harness
from chainrax._support.leaves import is_differentiable, split
from chainrax.layers import Chain, Dense
from chainrax.regularizers import l2
from tests.check import gradient_cases, hard_cases, model_cases


def by_chainrax(case: Any, args: Any) -> bool | None:
    """True for a pass, False for a fault at the right leaf, and else None."""
    report = cr.check_rrule(case.fn, *args)
    is_blamed = report.status == "fail" and report.findings[0].path == case.where
    return True if report.ok else False if is_blamed or case.correct else None


def on_floats(function: Any, args: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The peers take only floats, so they are spared the other leaves."""
    point, skeleton = split(args, is_differentiable)

    def flat(*floats: Any) -> tuple[Any, ...]:
        value = function(*skeleton.fill(floats))
        return tuple(filter(is_differentiable, jax.tree.leaves(value)))

    return flat, point


def by_check_grads(case: Any, args: Any) -> bool:
    flat, floats = on_floats(case.fn, args)
    try:
        jax.test_util.check_grads(flat, floats, order=1, modes=["rev"])
    except Exception:
        return False
    return True


def by_gradcheck(torch: Any, case: Any, args: Any) -> bool:
    """In float64, and along random directions for a large input."""
    flat, floats = on_floats(case.fn, args)
    value, pull = jax.jit(flat), jax.jit(lambda x, dy: jax.vjp(flat, *x)[1](dy))

    def arrays(tensors: Any) -> tuple[Any, ...]:
        return tuple(t.detach().resolve_conj().numpy() for t in tensors)

    class Function(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            ctx.point = arrays(inputs)
            return tuple(torch.tensor(np.array(y)) for y in value(*ctx.point))

        @staticmethod
        def backward(ctx: Any, *dys: Any) -> Any:
            # PyTorch's complex gradients are the conjugates of JAX's.
            pulled = pull(ctx.point, arrays(dy.conj() for dy in dys))
            return tuple(torch.tensor(np.conj(dx)) for dx in pulled)

    wide = [np.array(x, complex if jnp.iscomplexobj(x) else float) for x in floats]
    inputs = [torch.tensor(x, requires_grad=True) for x in wide]
    jax.config.update("jax_enable_x64", True)  # Callbacks run on other threads.
    try:
        with jax.enable_x64(True):
            is_large = sum(x.size for x in wide) > 300
            return bool(
                torch.autograd.gradcheck(Function.apply, inputs, fast_mode=is_large)
            )
    except Exception:
        return False
    finally:
        jax.config.update("jax_enable_x64", False)


def score(
    title: str, cases: Any, name: str, check: Callable[..., Any]
) -> dict[str, Any]:
    """Count the wrong verdicts. Every check compiles afresh, as a user's does."""
    times, missed, rejected = [], 0, 0
    for case in cases:
        with jax.enable_x64(case.x64):
            args, start = case.make_args(), time.perf_counter()
            verdict = check(case, args)
            times.append(time.perf_counter() - start)
        missed += not case.correct and verdict is not False
        rejected += case.correct and verdict is not True
    wrong = sum(not case.correct for case in cases)
    return {
        "case": title,
        "contender": name,
        "ms": 1e3 * statistics.median(times),
        "wrong, missed": f"{missed} of {wrong}",
        "right, rejected": f"{rejected} of {len(cases) - wrong}",
    }


def large_model(width: int, name: str, function: Any) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 4)
    model = Chain(*(Dense.init(width, width, jnp.tanh, key=key) for key in keys))
    start = time.perf_counter()
    cr.test_rrule(function, model)
    return {
        "case": f"Chain of {4 * width * (width + 1):,}",
        "contender": name,
        "ms": 1e3 * (time.perf_counter() - start),
        "wrong, missed": None,
        "right, rejected": None,
    }


def main() -> None:
    options = harness.parse(__doc__)
    functions = {"l2": l2, "output": lambda m: m(jnp.ones((8, len(m[0].weight))) / 4)}
    rows = [
        large_model(width, f"chainrax, {name}", function)
        for width in (158, 500)
        for name, function in functions.items()
        if options.k in "Chain"
    ]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    summary = {
        "peak memory so far, MB": peak / (1e6 if sys.platform == "darwin" else 1e3)
    }
    checks: dict[str, Any] = {"chainrax": by_chainrax, "check_grads": by_check_grads}
    if torch := harness.load_torch("cpu")[0]:
        checks["gradcheck"] = lambda *args: by_gradcheck(torch, *args)
    for title, cases in [
        ("reference", gradient_cases.CASES),
        ("hard", hard_cases.CASES),
        ("models", model_cases.CASES),
    ]:
        if options.k in title:
            rows += [score(title, cases, name, check) for name, check in checks.items()]
    for row in rows:
        row["ratio"] = row["ms"] / next(
            r["ms"] for r in rows if r["case"] == row["case"]
        )
    harness.report("checker", options, rows, summary)


if __name__ == "__main__":
    main()
