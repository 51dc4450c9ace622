"""The checker's verdicts and cost, beside `check_grads` and PyTorch's `gradcheck`.

`-k kernels` scores only the kernels in half precision.
`-k real` scores only the cases that call real code, which need the extra `cases`.
`-k chainrax` leaves out the peers, and `-k "real chainrax det"` picks cases by name.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

import chainrax as cr
from benchmarks import harness
from chainrax.layers import Chain, Dense
from chainrax.regularizers import l2
from tests.check import gradient_cases, hard_cases, kernel_cases, model_cases
from tests.check.real.case import ACCEPTED, Truth, is_float_array, on_arrays


def by_chainrax(case: Any, args: Any) -> bool | None:
    """True for a pass, False for a fault at the right leaf, and else None."""
    report = cr.check_rrule(case.fn, *args)
    is_blamed = report.status == "fail" and report.findings[0].path == case.where
    return True if report.ok else False if is_blamed or case.correct else None


def on_floats(function: Any, args: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The peers take only floats, so they are spared the other leaves."""
    return on_arrays(
        function, args, lambda x: is_float_array(x) or isinstance(x, float | complex)
    )


def by_check_grads(case: Any, args: Any, flatten: Any = on_floats) -> bool:
    flat, floats = flatten(case.fn, args)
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


def status_by_chainrax(case: Any, args: Any) -> str:
    try:
        return cr.check_rrule(case.fn, *args).status
    except Exception as error:
        return type(error).__name__


def status_by_check_grads(case: Any, args: Any) -> str:
    """It is spared the Python floats, which are settings in these cases."""
    return "pass" if by_check_grads(case, args, on_arrays) else "fail"


def run(cases: Any, check: Callable[..., Any]) -> tuple[list[Any], float]:
    """The verdicts and the median time. Each check compiles, as a user's does."""
    verdicts, times = [], []
    for case in cases:
        with jax.enable_x64(case.x64):
            args, start = case.make_args(), time.perf_counter()
            verdicts.append(check(case, args))
            times.append(time.perf_counter() - start)
    return verdicts, 1e3 * statistics.median(times)


def count(flags: Sequence[bool]) -> str | None:
    return f"{sum(flags)} of {len(flags)}" if flags else None


def row(
    title: str,
    name: str,
    ms: float,
    missed: Sequence[bool] = (),
    rejected: Sequence[bool] = (),
    borderline: Sequence[str] = (),
) -> dict[str, Any]:
    """The flags are true for a wrong verdict. Borderline cases give their statuses."""
    return {
        "case": title,
        "contender": name,
        "ms": ms,
        "wrong, missed": count(missed),
        "right, rejected": count(rejected),
        "borderline, failed": count([x == "fail" for x in borderline]),
        "borderline, inconclusive": count([x == "inconclusive" for x in borderline]),
    }


def score(
    title: str,
    cases: Any,
    name: str,
    check: Callable[..., Any],
    summary: dict[str, Any],
) -> dict[str, Any]:
    """Score one checker, and name chainrax's wrong verdicts in `summary`."""
    verdicts, ms = run(cases, check)
    pairs = list(zip(cases, verdicts, strict=True))
    missed = [verdict is not False for case, verdict in pairs if not case.correct]
    rejected = [verdict is not True for case, verdict in pairs if case.correct]
    for case, verdict in pairs:
        if name == "chainrax" and verdict is not case.correct:
            summary[f"{name} on {case.name}"] = "rejected" if case.correct else "missed"
    return row(title, name, ms, missed, rejected)


def score_real(pattern: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Score each checker on real code, and name its wrong verdicts in `summary`."""
    try:
        from tests.check.real.catalogue import CASES
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed, so the real cases are left out.")
        return
    checks = {"chainrax": status_by_chainrax, "check_grads": status_by_check_grads}
    for name, check in checks.items():
        cases = [case for case in CASES if pattern in f"real {name} {case.name}"]
        if not cases:
            continue
        statuses, ms = run(cases, check)
        missed, rejected, borderline = [], [], []
        for case, status in zip(cases, statuses, strict=True):
            is_mistake = status not in ACCEPTED[case.truth]
            if case.truth is Truth.WRONG:
                missed.append(is_mistake)
            elif case.truth is Truth.RIGHT:
                rejected.append(is_mistake)
            else:  # A checker without "inconclusive" has no right answer for these.
                borderline.append(status)
            if is_mistake:
                summary[f"{name} on {case.name} ({case.truth.name.lower()})"] = status
        yield row("real", name, ms, missed, rejected, borderline)


def large_model(width: int, name: str, function: Any) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 4)
    model = Chain(*(Dense.init(width, width, jnp.tanh, key=key) for key in keys))
    start = time.perf_counter()
    cr.test_rrule(function, model)
    ms = 1e3 * (time.perf_counter() - start)
    return row(f"Chain of {4 * width * (width + 1):,}", name, ms)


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
        ("kernels", kernel_cases.CASES),
    ]:
        for name, check in checks.items():
            # gradcheck needs float64, which a kernel for half precision refuses.
            if options.k in f"{title} {name}" and (title, name) != (
                "kernels",
                "gradcheck",
            ):
                rows.append(score(title, cases, name, check, summary))
    rows += score_real(options.k, summary)
    for result in rows:
        first = next(r for r in rows if r["case"] == result["case"])
        result["ratio"] = result["ms"] / first["ms"]
    harness.report("checker", options, rows, summary)


if __name__ == "__main__":
    main()
