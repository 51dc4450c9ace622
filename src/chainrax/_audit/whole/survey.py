"""From the recorded calls of one gradient to what is known of each operation."""

import contextlib
import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from chainrax._audit.recording.gradient_site import GradientSite
from chainrax._audit.recording.operands import Recording
from chainrax._audit.recording.recorder import Recorder
from chainrax._audit.recording.sampling import Log
from chainrax._audit.report import why_not_repeatable
from chainrax._audit.whole import nan
from chainrax._audit.whole.line import Line, Point, Verdict, scale_of
from chainrax._audit.whole.operations import Operation
from chainrax._audit.whole.probe import Reach
from chainrax._audit.whole.readings import Reading
from chainrax._audit.whole.trial import Trial, lack_of_memory
from chainrax._support.jax_internals.custom_rules import refuses_forward_mode
from chainrax._support.jax_internals.jaxprs import Jaxpr, evaluate
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import Leaf
from chainrax.check._api import check_frule, check_rrule
from chainrax.check._kinds import Definition
from chainrax.check._report import Finding

Call = Recording[GradientSite]

# Leaves move in so many groups, however many there are, so that the cost is linear.
_GROUPS, _LEAST_LINES = 4, 3
# Each site has to be compiled. Further calls of a site are cheap, unless large.
_SITES, _CALLS, _LARGE_CALLS, _LARGE_BYTES = 2, 12, 3, 2**18
# How far "nearby" is, as a fraction of each element.
_NEARBY = 0.01
# The replay's value may be off by this part, since the program's is rounded.
_REPRODUCED = 0.05
_WRONG_AS_A_WHOLE = Finding(
    "fail",
    "mismatch",
    "",
    "the function is smooth here, but this is not its slope, and no one operation is "
    "to blame. Look for steps that cancel at this point, such as sign or floor.",
)


class Fault(NamedTuple):
    """An operation whose derivative is wrong, along a direction in some leaves.

    Attributes:
        is_of_whole: Whether the reading is a part of the whole's, and so comparable.
    """

    operation: Operation
    reading: Reading
    whole: Reading
    paths: list[str]
    is_of_whole: bool


class Excuse(enum.Enum):
    """What one call of a gradient says for a rule that did not pass alone."""

    NONE = enum.auto()
    NO_FAULT_HERE = enum.auto()
    BY_USE = enum.auto()  # It differs in this very call, but not as it is used.


@dataclasses.dataclass
class Survey:
    """What the check of one gradient has found.

    Attributes:
        verdicts: The weightiest one of each operation.
        findings: What is wrong or in doubt, and is no one operation's gap.
        excuses: For each rule in doubt, at each call, how it is right as it is used.
        depends_on_holds: As for a `Line`. It is asked only if a rule is in doubt.
        reason: Why some calls could not be checked.
    """

    log: Log[GradientSite]
    verdicts: dict[Operation, Verdict] = dataclasses.field(default_factory=dict)
    faults: dict[Operation, Fault] = dataclasses.field(default_factory=dict)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    excuses: dict[Definition, list[Excuse]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    depends_on_holds: bool = False
    reverse: bool = True
    reason: str = ""

    @property
    def has_fault(self) -> bool:
        """Whether a finite gradient was found to be wrong."""
        return bool(self.faults) or _WRONG_AS_A_WHOLE in self.findings


class Surveyor:
    """Checks the calls of one site.

    Args:
        doubted: The rules that did not pass alone.
    """

    def __init__(
        self,
        survey: Survey,
        site: GradientSite,
        recorder: Recorder,
        doubted: Collection[Definition],
        options: Mapping[str, Any],
    ) -> None:
        self._survey, self._site, self._recorder = survey, site, recorder
        self._doubted, self._rtol = doubted, options["rtol"] or 0.0
        self._seeds = ([options["seed"], n] for n in itertools.count())
        self._leaves = list(site.paths)
        self._everything = False

    def check(self, calls: Sequence[Call]) -> None:
        """The first call with a finite value gets several lines, and the others one."""
        survey, is_first = self._survey, True
        self._given = self._site.restore(calls[0].arrays)[: self._site.count]
        is_alarmed = calls[0] is survey.log.alarmed
        if is_alarmed:  # That much is known, even if nothing can be replayed.
            survey.findings.append(nan.NAN)
        with self._recorder.labelling():
            replay = self._site.surroundings.around(self._site.transcript.replay)
            self._jaxpr: Jaxpr = jax.make_jaxpr(replay)(self._given)
        if is_alarmed and nan.may_be_scaled(self._jaxpr):
            survey.findings.pop()
            survey.notes.append("It was NaN in float16, as under loss scaling.")
        elif is_alarmed and not lack_of_memory(self._jaxpr):
            survey.findings[-1] = nan.located(
                nan.NAN, self._site, self._jaxpr, self._given
            )
            calls = calls[1:]
        if reason := lack_of_memory(self._jaxpr) or _unrepeatable(self._site):
            survey.reason = reason
            return
        for call in calls:
            given, values = self._take_apart(call)
            point = Point(given, [np.isfinite(value) for value in values])
            if any(finite.any() for finite in point.finite):
                self._check_point(point, values, thoroughly=is_first)
                is_first = False
        if is_first and calls:
            message = "its value is not finite in any call that was kept."
            survey.findings.append(Finding("inconclusive", "domain", "", message))

    def _take_apart(self, call: Call) -> tuple[list[Leaf], list[np.ndarray]]:
        leaves, site = self._site.restore(call.arrays), self._site
        values = call.arrays[site.count : site.alarm]
        return leaves[: site.count], [x.astype(np.complex128) for x in values]

    @functools.cached_property
    def _trial(self) -> Trial:
        site, selection, everything = (
            self._site,
            self._recorder.selection,
            self._everything,
        )
        return Trial(site, self._jaxpr, self._given, selection, everything=everything)

    def _line(self, point: Point, leaves: Sequence[int], **settings: Any) -> Line:
        """Once plain JAX has been in doubt, it stays watched."""
        seed = next(self._seeds)

        def make() -> Line:
            return Line(self._trial, point, leaves, seed, self._rtol, **settings)

        line = make()
        if settings or self._everything or not line.is_finite or line.is_explained:
            return line
        self._everything = True
        del self._trial
        return make()

    def _check_point(
        self, point: Point, values: list[np.ndarray], *, thoroughly: bool
    ) -> None:
        survey, first = self._survey, self._line(point, self._leaves)
        if not self._reproduces(point, first.run().values, values):
            survey.reason = (
                "a replay gives another value than the program got. A rule in it may "
                "read something that has changed since."
            )
            return
        if not first.is_finite:
            plain = nan.NAN if np.isnan(first.run().largest) else nan.INFINITE
            if not any(x.kind in ("nan", plain.kind) for x in survey.findings):
                survey.findings.append(
                    nan.located(plain, self._site, self._jaxpr, point.given)
                )
            return
        verdicts, is_clear = self._judge(
            [first, *self._further_lines(point, thoroughly)]
        )
        unsettled = _unsettled(verdicts)
        if thoroughly and (unsettled or not is_clear):
            nearby = self._nearby(point)
            lines = [self._line(nearby, self._leaves) for _ in range(_LEAST_LINES)]
            if all(line.is_finite for line in lines):
                verdicts, is_clear = self._judge(lines)
                survey.notes.append(
                    "It is on a kink or an edge, so a point nearby was checked too."
                )
        if thoroughly and not is_clear:
            message = (
                "finite differences do not settle, so the gradient cannot be judged."
            )
            survey.findings.append(Finding("inconclusive", "noise", "", message))
        survey.depends_on_holds |= bool(self._doubted) and first.depends_on_holds
        self._follow_up(point, thoroughly)

    def _further_lines(self, point: Point, thoroughly: bool) -> Iterator[Line]:
        """A group's fault is not drowned by the slopes of the other groups."""
        if not thoroughly:
            return
        count = min(len(self._leaves), _GROUPS)
        groups = [self._leaves[n::count] for n in range(count)]
        for leaves in groups if count > 1 else [self._leaves] * (_LEAST_LINES - 1):
            yield self._line(point, leaves)

    def _judge(self, lines: Sequence[Line]) -> tuple[dict[Operation, Verdict], bool]:
        """The verdicts of some lines, and whether all of plain JAX is settled."""
        survey, is_clear = self._survey, True
        verdicts: dict[Operation, Verdict] = {}
        for line in lines:
            found = {
                x: self._verdict(line, x)
                for x in line.run().operations
                if x.is_judged and x not in survey.faults
            }
            if not survey.has_fault and (false_kink := line.false_kink()):
                self._blame(line, *false_kink)
            is_clear &= line.is_explained and not any(
                verdict is Verdict.DOUBT and not x.owner for x, verdict in found.items()
            )
            for operation, verdict in found.items():
                verdicts[operation] = max(verdict, verdicts.get(operation, verdict))
        return verdicts, is_clear or survey.has_fault

    def _verdict(self, line: Line, operation: Operation) -> Verdict:
        """Judge one operation, and note the result."""
        verdicts, line = self._survey.verdicts, line.calmest(operation)
        verdict = line.judge(operation)
        verdicts[operation] = max(verdict, verdicts.get(operation, verdict))
        if verdict is Verdict.WRONG:
            self._blame(line, operation, line.run().of(operation))
        return verdict

    def _blame(self, line: Line, operation: Operation | None, reading: Reading) -> None:
        survey = self._survey
        if operation is None:
            survey.findings.append(_WRONG_AS_A_WHOLE)
            return
        survey.verdicts[operation] = Verdict.WRONG
        paths = [self._site.paths[number] for number in line.leaves]
        is_of_whole = line.trial.reverse and not line.settings
        whole = line.run(isolates=False).whole
        survey.faults[operation] = Fault(operation, reading, whole, paths, is_of_whole)

    def _follow_up(self, point: Point, thoroughly: bool) -> None:
        """Wake the rules that were silent, and ask how the doubted ones are used."""
        survey = self._survey
        for owner in self._trial.probed.owners:
            own = [x for op, x in survey.verdicts.items() if op.owner == owner]
            if thoroughly and own and max(own) <= Verdict.BLURRED:
                for line, found in self._focused(
                    point, owner, Reach.SILENT, Reach.SILENT
                ):
                    for operation in found:
                        self._verdict(line, operation)
            if own and owner in self._doubted and Verdict.WRONG not in own:
                survey.excuses.setdefault(owner, []).append(self._excuse(point, owner))

    def _focused(
        self, point: Point, owner: Definition, motions: Reach, cotangents: Reach
    ) -> Iterator[tuple[Line, dict[Operation, Verdict]]]:
        """Lines until one has a verdict, with some of a rule's inputs made random."""
        focus = self._trial.probed.owners[owner]
        knobs = {"focus": focus, "motions": motions, "cotangents": cotangents}
        for _ in range(_LEAST_LINES):
            line = self._line(point, self._leaves, **knobs)
            found = {
                x: line.calmest(x).judge(x)
                for x in line.run().operations
                if x.owner == owner
            }
            yield line, found
            if found and min(found.values()) >= Verdict.RIGHT:
                return

    def _excuse(self, point: Point, owner: Definition) -> Excuse:
        """Right as used means: wrong for random inputs here, but not for real ones.

        Inputs that stand still and cotangents that vanish are woken throughout, so that
        a fault is not excused for being small or silent in this call.
        """

        def verdict(motions: Reach, cotangents: Reach) -> Verdict:
            found = [x for _, x in self._focused(point, owner, motions, cotangents)]
            return max(
                (x for each in found for x in each.values()), default=Verdict.SILENT
            )

        if verdict(Reach.SILENT, Reach.ALL) is Verdict.RIGHT:
            differs = verdict(Reach.ALL, Reach.ALL) is not Verdict.RIGHT
            return Excuse.BY_USE if differs else Excuse.NO_FAULT_HERE
        # Random cotangents show a fault, or make the rule raise. Real ones may be bound
        # to a subspace, as when the value is free up to a constant or a phase.
        for line, found in self._focused(point, owner, Reach.SILENT, Reach.SILENT):
            if Verdict.WRONG in found.values():
                return Excuse.NONE
            if found and all(line.run().of(x).confirms_each_output for x in found):
                return Excuse.BY_USE
        return Excuse.NONE if found else Excuse.NO_FAULT_HERE

    def _reproduces(
        self, point: Point, found: Sequence[np.ndarray], values: Sequence[np.ndarray]
    ) -> bool:
        def is_close(found: Sequence[Any]) -> bool:
            parts = zip(found, values, point.finite, strict=True)
            pairs = [(np.asarray(a)[finite], b[finite]) for a, b, finite in parts]
            a, b = (np.concatenate(side) for side in zip(*pairs, strict=True))
            return bool(np.linalg.norm(a - b) <= _REPRODUCED * np.linalg.norm(b))

        if self._site.surroundings.has_members:
            return True  # The others had inputs of their own.
        # In double precision, chaos or a value near zero may come out otherwise.
        return is_close(found) or is_close(self._in_own_precision(point.given))

    @functools.cached_property
    def _in_own_precision(self) -> Callable[..., Any]:
        return jax.jit(functools.partial(evaluate, self._jaxpr))

    def _nearby(self, point: Point) -> Point:
        """Zeros become positive and the rest smaller, which suits most domains."""
        rng, given = np.random.default_rng(next(self._seeds)), list(point.given)
        for number in self._leaves:
            x = np.asarray(given[number])
            step = _NEARBY * scale_of(x) * rng.uniform(0.5, 1, x.shape)
            given[number] = x + np.where(x.real > 0, -step, step)
        return point._replace(given=given)


def _unsettled(verdicts: dict[Operation, Verdict]) -> bool:
    """Whether a hand-written derivative met only kinks. Plain JAX may: it is exact."""
    owners = {x.owner for x, verdict in verdicts.items() if verdict is Verdict.KINK}
    settled = {x.owner for x, verdict in verdicts.items() if verdict >= Verdict.RIGHT}
    return bool(owners - settled - {None})


def _unrepeatable(site: GradientSite) -> str:
    if "io_callback" in site.transcript.operations():
        return "it calls io_callback, which a check must not repeat."
    return ""


def survey_of(
    log: Log[GradientSite],
    recorder: Recorder,
    doubted: Collection[Definition],
    options: Mapping[str, Any],
) -> Survey:
    """Check one gradient. What keeps it from being replayed is no fault of its own."""
    survey = Survey(log)
    for calls in _sites_of(log):
        site = calls[0].site
        survey.reverse = site.reverse
        # `linearize` may be meant for transposing, and then takes a custom_vjp too.
        for reverse in (site.reverse, True):
            site.reverse = reverse
            with site.settings(), site.surroundings.context():
                try:
                    Surveyor(survey, site, recorder, doubted, options).check(calls)
                except Exception as error:
                    if refuses_forward_mode(error) and not site.reverse:
                        continue
                    if not _passes_eagerly(calls[0], error, options):
                        survey.reason = why_not_repeatable(error)
            break
    return survey


def _passes_eagerly(call: Call, error: Exception, options: Mapping[str, Any]) -> bool:
    """A rule that needs concrete values cannot be probed, but the whole may pass."""
    site, count = call.site, len(call.site.paths)
    given = site.restore(call.arrays)[: site.count]

    def function(*point: Leaf) -> list[jax.Array]:
        return site.transcript.replay([*point, *given[count:]], staged=False)

    check = check_rrule if site.reverse else check_frule
    with contextlib.suppress(Exception):
        settings = {"seed": options["seed"], "rtol": options["rtol"]}
        return (
            isinstance(error, NEEDS_VALUES)
            and check(function, *given[:count], **settings).ok
        )
    return False


def _sites_of(log: Log[GradientSite]) -> Iterator[list[Call]]:
    """The calls to check, by site: one that gave NaN, and some of each kind."""
    sites: dict[GradientSite, list[Call]] = {}
    counts: dict[object, int] = {}
    if log.alarmed:
        sites[log.alarmed.site] = [log.alarmed]
    for signature, sample in log.samples.items():
        calls = sample.calls()
        most = _CALLS if calls[0].nbytes < _LARGE_BYTES else _LARGE_CALLS
        for call in [calls[0], *sample.late, *calls[1:]][:most]:
            if call.site not in sites and counts.get(signature.kind, 0) < _SITES:
                sites[call.site] = []
                counts[signature.kind] = counts.get(signature.kind, 0) + 1
            with contextlib.suppress(KeyError):
                sites[call.site] += [call] * (call not in sites[call.site])
    return iter(sites.values())
