"""The checks of one recorded run, as steps that `audit` and the command both take."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from chainrax._audit.alone.verdict import Examiner
from chainrax._audit.combine import Judge
from chainrax._audit.options import GRADIENT
from chainrax._audit.recording.recorder import Recorder, paused
from chainrax._audit.recording.sampling import Log
from chainrax._audit.report import RuleReport
from chainrax._audit.whole.survey import Survey, survey_of
from chainrax._support.messages import name_of
from chainrax.check._kinds import Definition


class Subject(NamedTuple):
    """A rule or a gradient that is to be checked."""

    log: Log[Any]
    is_gradient: bool

    @property
    def name(self) -> str:
        """As in its report."""
        return GRADIENT * self.is_gradient + self.log.definition.name


class Inquiry:
    """Checks the rules first, since the gradients then settle the doubts about them.

    Args:
        options: For `check_rrule`; it has at least `seed` and `rtol`.
        text: Only what has this in its name is reported.
    """

    def __init__(
        self, recorder: Recorder, options: Mapping[str, Any], text: str = ""
    ) -> None:
        self._recorder, self._options, self._text = recorder, options, text.lower()
        self.alone: dict[Definition, RuleReport] = {}
        self._surveys: list[Survey] = []

    def _is_chosen(self, name: str) -> bool:
        return self._text in name.lower()

    def subjects(self) -> list[Subject]:
        """What ran. A chosen rule needs the gradients, and so may a primitive."""
        recorder = self._recorder
        rules, gradients = (
            [Subject(x, is_gradient) for x in logs.values() if x.count or x.problem]
            for logs, is_gradient in (
                (recorder.rules, False),
                (recorder.gradients, True),
            )
        )
        rules = [rule for rule in rules if self._is_chosen(rule.name)]

        def is_needed(gradient: Subject) -> bool:
            operations = (x for s in gradient.log.samples for x in s.kind[0])  # type: ignore[index]
            return bool(rules) or any(
                map(self._is_chosen, [gradient.name, *operations])
            )

        return rules + list(filter(is_needed, gradients))

    def examine(self, subject: Subject) -> RuleReport:
        """Check one. Its report may yet change, when all the others are known."""
        log = subject.log
        with _quietly():
            if not subject.is_gradient:
                self.alone[log.definition] = Examiner(log, self._options).report()
                return self.alone[log.definition]
            doubted = [rule for rule, report in self.alone.items() if not report.ok]
            self._surveys.append(survey_of(log, self._recorder, doubted, self._options))
        return self._judge().gradient(self._surveys[-1])[0]

    def _judge(self) -> Judge:
        logs, seed = self._recorder.rules, self._options["seed"]
        return Judge(self.alone, logs, self._surveys, seed)

    def reports(self) -> tuple[list[RuleReport], list[RuleReport]]:
        """Those of the rules and of the gradients that add to them; all gradients."""
        judge = self._judge()
        gradients = list(map(judge.gradient, self._surveys))
        gradients = [pair for pair in gradients if self._is_chosen(pair[0].name)]
        rules = [report for report in judge.rules() if self._is_chosen(report.name)]
        return rules + [x for x, adds in gradients if adds], [x for x, _ in gradients]

    def _judged_in_place(self) -> set[Definition]:
        operations = (x for survey in self._surveys for x in survey.verdicts)
        return {operation.owner for operation in operations if operation.owner}

    def notes(self) -> list[str]:
        """One for each reason why a rule that was met has no report."""
        ignored, in_place = self._recorder.selection.ignored, self._judged_in_place()
        idle = [
            rule.name
            for rule, log in self._recorder.rules.items()
            if not (log.count or log.problem or rule in in_place)
        ]
        with_reasons = [f"{x} ({why})" if why else x for x, why in ignored.items()]
        return _listing("Left out on purpose", with_reasons) + _listing(
            "Not checked, as they never ran on floats outside a derivative", idle
        )

    def absences(self) -> list[str]:
        """Notes of what was never met."""
        selection = self._recorder.selection
        unused = [x if isinstance(x, str) else name_of(x) for x in selection.unused]
        has_rules = self._recorder.rules or selection.ignored or self._judged_in_place()
        notes = _listing("To be ignored, but never called", unused)
        return notes + ["No hand-written rule was called."] * (not has_rules)


def _listing(why: str, names: list[str]) -> list[str]:
    return [f"{why}: {', '.join(sorted(set(names)))}."] if names else []


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The program has given its warnings, and JAX logs a callback that refuses ours."""
    with paused(), warnings.catch_warnings(action="ignore"):
        logger = logging.getLogger("jax")
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)
