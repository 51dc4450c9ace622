"""The errors that a faulty rule or tangent raises."""


class RuleError(TypeError, ValueError):
    """A rule, or a tangent, breaks the contract.

    Attributes:
        path: The leaf at fault, such as `args[0].weight`, or "" if there is none.
    """

    def __init__(self, message: str, *, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class MissingDerivativeError(RuleError, NotImplementedError):
    """A derivative marked `not_implemented` was needed."""


def closure_error(name: str) -> RuleError:
    """The error for a differentiated value that did not come in as an argument."""
    return RuleError(
        f"{name} closes over a value that is being differentiated or transformed, and "
        "a rule can only give tangents for arguments. Pass the value as a positional "
        "argument (a callable object must be a pytree), or apply "
        "chainrax.ignore_derivatives to it."
    )
