"""The errors that a faulty rule or tangent raises."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax


class RuleError(TypeError, ValueError):
    """A rule, or a tangent, breaks the contract.

    Attributes:
        path: The leaf at fault, such as `args[0].weight`, or "" if there is none.

    Examples:
        >>> import chainrax as cr
        >>> try:
        ...     cr.canonicalize({"w": 1.0}, cr.Tangent(w=[1.0, 2.0]))
        ... except cr.RuleError as error:
        ...     print(error.path)
        primal['w']
    """

    def __init__(self, message: str, *, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class MissingDerivativeError(RuleError, NotImplementedError):
    """A derivative marked `not_implemented` was needed."""


def closure_error(name: str) -> RuleError:
    """The error for a traced value that did not come in as an argument."""
    return RuleError(
        f"{name} closes over a value that is being differentiated or transformed, or "
        "was given a function that does, and a rule sees only its arguments. Pass the "
        "value as a positional argument (a callable object must be a pytree), or pass "
        "the function as cr.closure(function, *example_args). To hold a differentiated "
        "value fixed, apply chainrax.ignore_derivatives to it."
    )


def no_forward_mode_error(name: str) -> RuleError:
    """The error for `jvp` of a function that has only an rrule."""
    return RuleError(
        f"{name} has only an rrule, so it has no forward-mode derivative. Use "
        f"@custom_rule(forward=True), or write {name}.def_frule."
    )


_running: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar(
    "running", default=()
)


@contextlib.contextmanager
def inside_rule(name: str) -> Iterator[None]:
    """Put plain words on the two obscure ways in which running a rule goes wrong."""
    outer = _running.get()
    token = _running.set((*outer, name))
    try:
        yield
    except RecursionError:
        if name in outer:
            raise
        raise RuleError(
            f"{name}: its rule calls itself without end. Inside a rule, differentiate "
            f"{name}.primal, not {name}."
        ) from None
    except jax.errors.UnexpectedTracerError as error:
        raise closure_error(name) from error
    finally:
        _running.reset(token)
