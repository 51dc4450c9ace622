"""`custom_rule`: a function that carries its own differentiation rules."""

import copyreg
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax

from chainrax._support.jax_internals.custom_rules import refuses_forward_mode
from chainrax._support.jax_internals.meshes import MeshAxes, vary, varying_axes
from chainrax._support.jax_internals.traces import (
    is_ref,
    is_tracer,
    refuses_symbolic_zeros,
)
from chainrax._support.leaves import Leaf, PyTree, is_differentiable
from chainrax._support.paths import Patterns
from chainrax._support.validation import require_function
from chainrax.rules._dispatch import RuleTable
from chainrax.rules._errors import no_forward_mode_error
from chainrax.rules._lowering.call import Call, is_inside_rule_of
from chainrax.rules._lowering.custom_jvp import as_custom_jvp
from chainrax.rules._lowering.custom_vjp import as_custom_vjp
from chainrax.rules._lowering.entry import guard_closure, with_jax_arrays
from chainrax.rules._lowering.output import Output
from chainrax.rules._pickling import is_found_by_name, owner_of, stand_in
from chainrax.rules._signature import Arguments, Rule, Signature
from chainrax.rules._state import Updates, write_back

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Example:
    """Inputs at which to check a rule; see `CustomRule.def_example`."""

    make_args: Callable[[], PyTree]
    kwargs: Mapping[str, PyTree]
    fixed: Patterns


class CustomRule(Generic[P, R]):
    """A function with hand-written rules. `custom_rule` makes one.

    Attributes:
        primal: The function without its rules.
        forward: Whether forward mode is derived from a pullback that has no frule.
        examples: What `def_example` has registered.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> sine = cr.custom_rule(jnp.sin)
        >>> isinstance(sine, cr.CustomRule), sine.primal is jnp.sin, sine.rrule_for(0.0)
        (True, True, None)
    """

    __name__: str

    def __init__(self, primal: Callable[P, R], *, forward: bool = False) -> None:
        require_function(
            "custom_rule", primal, "options by keyword: @custom_rule(forward=True)"
        )
        self.__name__ = type(primal).__name__
        functools.update_wrapper(self, primal, updated=())
        self.primal, self.forward = primal, forward
        self.examples: list[Example] = []
        self._rrules, self._frules = RuleTable(), RuleTable()

    # Late, since an unpickled rule is made without `__init__`.
    @functools.cached_property
    def _signature(self) -> Signature:
        return Signature(self.primal)

    @overload
    def def_rrule(self, rule: F, /, *, on: Any = ..., selective: bool = ...) -> F: ...
    @overload
    def def_rrule(
        self, /, *, on: Any = ..., selective: bool = ...
    ) -> Callable[[F], F]: ...
    def def_rrule(
        self, rule: Any = None, /, *, on: Any = object, selective: bool = False
    ) -> Any:
        """Define the reverse-mode rule: `rule(*args) -> (value, pullback)`.

        The pullback takes the value's cotangent, and returns a tuple with one tangent
        per positional argument. Whatever it captures is kept for the backward pass.

        Args:
            rule: Takes the function's own arguments.
            on: Use it only if the first argument is of this class. The most specific
                class wins.
            selective: Call it as `pullback(dy, wanted)`, with one bool per argument.
                For tangents that are best computed together; else see `Thunk`.
        """
        return self._define(self._rrules, "def_rrule", rule, on, selective=selective)

    @overload
    def def_frule(self, rule: F, /, *, on: Any = ..., markers: bool = ...) -> F: ...
    @overload
    def def_frule(
        self, /, *, on: Any = ..., markers: bool = ...
    ) -> Callable[[F], F]: ...
    def def_frule(
        self, rule: Any = None, /, *, on: Any = object, markers: bool = False
    ) -> Any:
        """Define the forward-mode rule: `rule(primals, tangents) -> (y, dy)`.

        Without an rrule, JAX transposes it for reverse mode.

        Args:
            rule: Takes two tuples, and then the function's keyword-only arguments.
            on: As for `def_rrule`.
            markers: Give it `ZeroTangent()` for each float leaf that is not
                differentiated, in place of dense zeros.
        """
        return self._define(self._frules, "def_frule", rule, on, markers=markers)

    def _define(
        self, table: RuleTable, method: str, rule: Any, on: Any, **options: bool
    ) -> Any:
        where = f"{self.__name__}.{method}"

        def register(function: F) -> F:
            if isinstance(function, type) or not callable(function):
                raise TypeError(
                    f"{where} expects a function, but got {function!r}. To choose by "
                    f"type, write @{where}(on=...)."
                )
            entry = Rule(function, **options)
            table.register(f"{where}(on=...)", on, entry)
            return function

        return register if rule is None else register(rule)

    def opt_out(self, kind: Any) -> None:
        """Use autodiff of the function when its first argument is of class `kind`."""
        for table in (self._rrules, self._frules):
            table.register(f"{self.__name__}.opt_out", kind, None)

    def def_example(
        self,
        make_args: F,
        *,
        kwargs: Mapping[str, PyTree] | None = None,
        fixed: Patterns = None,
    ) -> F:
        """Register inputs for `chainrax check` and `pytest --chainrax`.

        Args:
            make_args: Returns a tuple of positional arguments. It runs only in a check.
            kwargs: Keyword arguments for the call.
            fixed: Leaves that the checker must not perturb, as for `check_rrule`.
        """
        where = f"{self.__name__}.def_example"
        require_function(where, make_args, "def_example(lambda: (x, y))")
        self.examples.append(Example(make_args, dict(kwargs or {}), fixed))
        return make_args

    def rrule_for(self, *args: PyTree, **kwargs: PyTree) -> Callable[..., Any] | None:
        """The rrule, as it was written, that applies to these arguments, or None."""
        rule = self._rrules.find(self._sort(args, kwargs).args)
        return rule.function if rule else None

    def frule_for(self, *args: PyTree, **kwargs: PyTree) -> Callable[..., Any] | None:
        """The frule, as it was written, that applies to these arguments, or None."""
        rule = self._frules.find(self._sort(args, kwargs).args)
        return rule.function if rule else None

    def _sort(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Arguments:
        return self._signature.sort(self.__name__, args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Callable[..., R]: ...
    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Self | Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    # Like a function, it is its own copy. A model that holds it then keeps its static
    # structure when it is copied, and `jit` does not compile again.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if not is_found_by_name(self):
            return copyreg.__newobj__, (type(self),), self._state()  # type: ignore[attr-defined]
        if self.__module__ != "__main__":
            return getattr(self, "__qualname__", self.__name__)
        # A script's rule must go by name with pickle, but whole with cloudpickle. Both
        # treat functions so, and so two functions stand in for it.
        vars(self._contents)["state"] = self._state()
        return self._find_or_make, (self._handle, type(self)), self._contents

    @functools.cached_property
    def _handle(self) -> Callable[[], None]:
        return stand_in(self, "_handle")

    @functools.cached_property
    def _contents(self) -> Callable[[], None]:
        return stand_in(self, "_contents")

    @staticmethod
    def _find_or_make(handle: Callable[[], None], kind: type) -> Any:
        """The script's own rule if it was stored by name, and else an empty one."""
        return owner_of(handle) or object.__new__(kind)

    def _state(self) -> dict[str, Any]:
        """Everything that defines the rule, in public terms."""
        return {
            "attributes": {
                name: value
                for name, value in vars(self).items()
                if name != "examples" and (name.endswith("__") or name[0] != "_")
            },
            "examples": [(e.make_args, e.kwargs, e.fixed) for e in self.examples],
            "rules": (self._rrules.entries(), self._frules.entries()),
        }

    def __setstate__(self, state: Any) -> None:
        # It was found by name, and is whole already.
        if "primal" in vars(self):
            return
        state = state.state if callable(state) else state
        vars(self).update(state["attributes"])
        self.examples = [Example(*parts) for parts in state["examples"]]
        self._rrules, self._frules = map(RuleTable, state["rules"])

    def __repr__(self) -> str:
        return f"<custom_rule {self.__name__}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = self._sort(args, kwargs)
        rrule = self._rrules.find(arguments.args)
        frule = self._frules.find(arguments.args)
        if rrule is None and frule is None:
            return self.primal(*args, **kwargs)
        arguments = with_jax_arrays(arguments)
        call, tracers = self._call(arguments, [rrule, frule], _is_operand)
        # A rule's own call gets a copy of the state: the outer call updates it, and the
        # pullback may need it as it was.
        is_repeated = call.has_state and is_inside_rule_of(self.primal)
        # No argument can be differentiated, so the rules have nothing to do.
        if not any(map(is_tracer, tracers)):
            given = call.arguments(tracers) if is_repeated else arguments
            return guard_closure(call.name, call.primal(*given.args, **given.options))
        try:
            output, updates = self._apply(call, rrule, frule, tracers)
        except TypeError as error:
            # JAX's own words speak of a `custom_vjp`, which the user never wrote.
            if not refuses_forward_mode(error) or frule or self.forward:
                raise
            raise no_forward_mode_error(call.name) from None
        if not is_repeated:
            write_back(call.name, updates, arguments.args, arguments.options)
        return output.value()

    def _call(
        self,
        arguments: Arguments,
        rules: list[Rule | None],
        is_operand: Callable[[Leaf], bool],
    ) -> tuple[Call, list[jax.Array]]:
        return Call.of(
            self.__name__, self.primal, self._signature, rules, arguments, is_operand
        )

    def _apply(
        self,
        call: Call,
        rrule: Rule | None,
        frule: Rule | None,
        tracers: list[jax.Array],
    ) -> tuple[Output, Updates]:
        call, operands = call.traced(tracers)
        if rrule is not None and (axes := _mixed_axes(call)):
            tracers = [vary(x, axes) if is_differentiable(x) else x for x in tracers]
            call, operands = call.traced(tracers)
        if rrule is None and call.shared:  # JAX batches an frule rightly.
            call = dataclasses.replace(call, shared=())

        def run(operands: list[jax.Array]) -> Output:
            try:
                if rrule is not None and frule is None and not self.forward:
                    return call.unspread(as_custom_vjp(call, rrule, operands))
                return call.unspread(as_custom_jvp(call, rrule, frule, operands))
            except NotImplementedError as error:
                # Eager shard_map refuses symbolic zeros. A call gets that far only
                # if nothing differentiates it.
                if not refuses_symbolic_zeros(error):
                    raise
                return call.evaluate(operands)

        observer = call.observer
        with jax.named_scope(call.name):
            output = observer.watch(call, run, operands) if observer else run(operands)
            return output, call.updates(operands)


def _is_operand(leaf: Leaf) -> bool:
    return is_tracer(leaf) or is_ref(leaf)


def _mixed_axes(call: Call) -> MeshAxes:
    """The axes of a `shard_map` along which some float outputs vary, but not all.

    Summing a cotangent over those devices would count the other outputs many times,
    so the inputs are made to vary, and JAX places the sums itself.
    """
    avals = call.body.program.out_avals if call.body else ()
    if not varying_axes(avals):
        return frozenset()
    # An integer's cotangent has the dtype float0.
    floats = [a for a in avals if a.to_ct_aval().dtype == a.dtype]
    axes = varying_axes(floats)
    return frozenset(a for a in axes if any(a not in y.mat.varying for y in floats))


@overload
def custom_rule(
    function: Callable[P, R], /, *, forward: bool = ...
) -> CustomRule[P, R]: ...
@overload
def custom_rule(
    *, forward: bool = ...
) -> Callable[[Callable[P, R]], CustomRule[P, R]]: ...
def custom_rule(function: Any = None, /, *, forward: bool = False) -> Any:
    """Let a function or a method take hand-written differentiation rules.

    Until a rule applies, JAX differentiates the body.

    Args:
        function: Its positional parameters may be any pytrees. Keyword-only ones are
            options, and get no tangent.
        forward: Derive forward mode by transposing the pullback, which must then be
            linear. Reverse mode still runs the pullback as written.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> @cr.custom_rule(forward=True)
        ... def softplus(x):
        ...     return jnp.logaddexp(x, 0.0)
        >>> @softplus.def_rrule
        ... def softplus_rrule(x):
        ...     return softplus(x), lambda dy: dy * jax.nn.sigmoid(x)
        >>> float(jax.grad(softplus)(0.0)), float(jax.hessian(softplus)(0.0))
        (0.5, 0.25)
    """
    if function is None:
        return functools.partial(CustomRule, forward=forward)
    return CustomRule(function, forward=forward)
