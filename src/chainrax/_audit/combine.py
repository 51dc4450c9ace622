"""Weighing what a rule does alone against what it does in the program's gradients.

Alone, a rule is checked finely and in every direction, but that includes directions in
which its arguments never move. In its place it meets the program's own symbolic zeros
and constraints, but only in the calls of a few steps.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from chainrax._audit.alone.scope import listed
from chainrax._audit.options import GRADIENT
from chainrax._audit.recording.sampling import Log
from chainrax._audit.recording.selection import Role
from chainrax._audit.recording.site import Site
from chainrax._audit.report import RuleReport
from chainrax._audit.whole.line import Verdict
from chainrax._audit.whole.survey import Excuse, Fault, Survey
from chainrax.check._kinds import Definition
from chainrax.check._report import Finding, number, percent, relative_error, worst_first

# What a constraint on the arguments can explain. A wrong dtype or a NaN is not.
_OF_DIRECTIONS = ("mismatch", "surrogate")
# A solver that passes alone may be off by its tolerance in place, but not by this much.
_GROSS = 0.05


class Judge:
    """Makes the final reports.

    Args:
        alone: The report of each rule by itself.
        logs: What was recorded of those rules.
    """

    def __init__(
        self,
        alone: Mapping[Definition, RuleReport],
        logs: Mapping[Definition, Log[Site]],
        surveys: Sequence[Survey],
        seed: int,
    ) -> None:
        self._alone, self._logs, self._surveys, self._seed = alone, logs, surveys, seed

    def rules(self) -> list[RuleReport]:
        """Those that were checked alone, and then those of primitives and the like."""
        operations = (x for survey in self._surveys for x in survey.verdicts)
        others = {x.owner: None for x in operations if x.owner and x.is_judged}
        reports = [self._of_rule(owner) for owner in self._alone]
        primitives = (self._of_primitive(x) for x in others if x not in self._alone)
        return reports + [report for report in primitives if report is not None]

    def _verdicts(self, owner: Definition) -> set[Verdict]:
        pairs = (pair for survey in self._surveys for pair in survey.verdicts.items())
        return {verdict for operation, verdict in pairs if operation.owner == owner}

    def _blame(self, fault: Fault) -> str:
        """Whose the gap is: "own", another "rule"'s, "meant", or an "assumption"'s."""
        operation, owner = fault.operation, fault.operation.owner
        alone = self._alone.get(owner) if owner else None
        inner = [self._alone.get(label.definition) for label in operation.labels]
        if any(x is not None and x.status == "fail" for x in [alone, *inner]):
            return "rule"
        if any(label.role is Role.SURROGATE for label in operation.labels):
            return "meant"
        if alone is not None and operation.iterates:
            if alone.status == "inconclusive":
                return "assumption"
            if alone.ok and _error(fault) < _GROSS:
                return "meant"
        return "own"

    def _faults(self, owner: Definition) -> list[Fault]:
        faults = (x for survey in self._surveys for x in survey.faults.values())
        return [fault for fault in faults if fault.operation.owner == owner]

    def _own_faults(self, owner: Definition) -> list[Finding]:
        own = [fault for fault in self._faults(owner) if self._blame(fault) == "own"]
        return [_finding(fault) for fault in own[:3]]

    def _of_rule(self, owner: Definition) -> RuleReport:
        report, verdicts = self._alone[owner], self._verdicts(owner)
        if faults := self._own_faults(owner):
            notes = ("It passes alone, so the fault needs the program's own call.",)
            return dataclasses.replace(
                report,
                findings=worst_first(faults),
                notes=notes if report.ok else (),
                reason="",
                _inputs=None,
            )
        excuses = {x for survey in self._surveys for x in survey.excuses.get(owner, ())}
        is_right = Verdict.RIGHT in verdicts and Verdict.WRONG not in verdicts
        if not (is_right and excuses and Excuse.NONE not in excuses):
            return report
        seen = report.reason or report.findings[0]
        if report.status != "fail":
            doubts = {finding.kind for finding in report.findings}
            may_need_constant = "constant" in doubts and any(
                x.depends_on_holds or x.reason for x in self._surveys
            )
            is_settled = not (
                self._logs[owner].problem or "resolution" in doubts or may_need_constant
            )
            note = (
                f"It is right as the program uses it. Alone it has no verdict: {seen}"
            )
            return _passed(report, note) if is_settled else report
        if any(
            x.status == "fail" and x.kind not in _OF_DIRECTIONS for x in report.findings
        ):
            return report
        note = (
            "It is right as the program uses it, and differs only for motions or "
            f"cotangents that the program does not give it. Alone: {seen}"
        )
        return _passed(report, note) if Excuse.BY_USE in excuses else report

    def _of_primitive(self, owner: Definition) -> RuleReport | None:
        """None if nothing ever moved through it."""
        verdicts, findings = self._verdicts(owner), self._own_faults(owner)
        if verdicts == {Verdict.SILENT}:
            return None
        if not findings and "rule" in map(self._blame, self._faults(owner)):
            findings = [_rests_on("a rule inside it")]
        elif not findings and (
            Verdict.DOUBT in verdicts or max(verdicts) < Verdict.RIGHT
        ):
            message = (
                "finite differences do not settle its derivative where the program "
                "calls it. Give a function that calls it to check_rrule."
            )
            findings = [Finding("inconclusive", "noise", "", message)]
        surveys = [
            s for s in self._surveys if any(x.owner == owner for x in s.verdicts)
        ]
        return RuleReport(
            owner.name,
            _mode(surveys[0]),
            self._seed,
            worst_first(findings),
            location=owner.location,
            calls=sum(survey.log.count for survey in surveys),
        )

    def gradient(self, survey: Survey) -> tuple[RuleReport, bool]:
        """Its report, and whether that says what no rule's report does."""
        own, derived = list(survey.findings), []
        for fault in survey.faults.values():
            operation, blame = fault.operation, self._blame(fault)
            if blame == "assumption":
                derived.append(_rests_on(operation.place.describe()))
            elif blame != "meant":
                is_own = blame == "own" and operation.owner is None
                (own if is_own else derived).append(_finding(fault))
        doubts = {x.owner for x, v in survey.verdicts.items() if v is Verdict.DOUBT}
        for report in (self._of_rule(rule) for rule in self._alone if rule in doubts):
            if not report.ok:
                derived.append(_rests_on(report.name))
        definition, reason = survey.log.definition, survey.reason or survey.log.problem
        findings = worst_first(dict.fromkeys(own + derived))
        is_failure = any(finding.status == "fail" for finding in findings)
        report = RuleReport(
            GRADIENT + definition.name,
            _mode(survey),
            self._seed,
            findings,
            tuple(dict.fromkeys(survey.notes)),
            location=definition.location,
            calls=survey.log.count,
            reason="" if is_failure else reason,
        )
        return report, bool(own or report.reason)


def _rests_on(rule: str) -> Finding:
    return Finding(
        "inconclusive", "rule", "", f"it rests on {rule}, which is in doubt."
    )


def _mode(survey: Survey) -> str:
    return "rrule" if survey.reverse else "frule"


def _passed(report: RuleReport, note: str) -> RuleReport:
    return dataclasses.replace(
        report, findings=(), notes=(note,), reason="", resolution=None
    )


def _error(fault: Fault) -> float:
    return relative_error(fault.reading.measured, fault.reading.claimed)


def _finding(fault: Fault) -> Finding:
    reading, whole, error = fault.reading, fault.whole, _error(fault)
    size = max(abs(whole.measured), abs(whole.claimed), whole.terms)
    message = (
        f"the derivative of {fault.operation.place.describe()} is wrong. Along a "
        f"random direction in {listed(fault.paths)}, finite differences give "
        f"{number(reading.measured)} there, but it gives {number(reading.claimed)}"
    )
    message += f" ({percent(error)} off)." if error < float("inf") else "."
    if size and fault.is_of_whole:
        message += f" That is {percent(abs(reading.gap) / size)} of the whole slope."
    if fault.operation.place.name in ("select_n", "cond"):
        message += " A branch for a special point must have the right slope too."
    expected, actual = reading.measured, reading.claimed
    return Finding("fail", "mismatch", "", message, None, expected, actual, error)
