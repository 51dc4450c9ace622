"""Keeping a few calls of a rule or a gradient, however many it has."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Generic

import numpy as np

from chainrax._audit.recording.operands import Recording, Signature, SomeSite
from chainrax.check._kinds import Definition, Function

# A log keeps a call of each kind, up to this many. Each will cost a full check.
_KINDS = 48
# Besides, it keeps this many signatures, and admits none once it holds this much.
_SIGNATURES, _LOG_BYTES = 32, 64 * 2**20
# A signature keeps this many calls at random, or as many as fit, but at least one.
_CALLS, _SIGNATURE_BYTES = 128, 2**20
# Extremes are followed for this many arrays, up to this size. A larger array has a wide
# range of values in any call.
_EXTREME_ARRAYS, _EXTREME_BYTES = 4, 2**16
# For larger calls, extremes are sought in this many, and from then on at this stride.
_EARLY_CALLS, _STRIDE = 256, 16
# The late call is replaced each time that the run has grown by this share.
_LATE_SHARE = 1 / 64


class Sample(Generic[SomeSite]):
    """Calls of one signature: the first, a late one, a uniform draw and the extremes.

    A rule that is wrong only in places is most often so at large values or near zero.

    Attributes:
        late: The late call, in a list that is empty at first.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._count, self._batches = rng, 0, 0
        self._first: list[Recording[SomeSite]] = []
        self.late: list[Recording[SomeSite]] = []
        self._late_batch = 0
        self._drawn: list[
            tuple[float, int, Recording[SomeSite]]
        ] = []  # a heap, by random ticket
        self._extremes: dict[tuple[int, int], tuple[float, Recording[SomeSite]]] = {}

    def calls(self) -> list[Recording[SomeSite]]:
        """The kept calls, with the drawn ones last and no two alike."""
        extremes = [call for _, call in self._extremes.values()]
        drawn = [call for _, _, call in sorted(self._drawn, key=lambda entry: entry[1])]
        distinct: dict[Hashable, Recording[SomeSite]] = {}
        for call in [*self._first, *extremes, *self.late, *drawn]:
            distinct.setdefault(tuple(hash(x.tobytes()) for x in call.arrays), call)
        return list(distinct.values())

    @property
    def nbytes(self) -> int:
        """About how much memory the calls take."""
        kept = 2 + len(self._drawn) + len(self._extremes)
        return kept * sum(call.nbytes for call in self._first)

    def offer(
        self, site: SomeSite, arrays: Sequence[np.ndarray], batch: Sequence[int]
    ) -> None:
        """Consider each member of a batch of calls."""

        @functools.cache
        def copy(member: int) -> Recording[SomeSite]:
            return _member(site, arrays, batch, member)

        self._first = self._first or [copy(0)]
        self._draw(math.prod(batch), copy)
        self._batches += 1
        if self._batches > self._late_batch * (1 + _LATE_SHARE):
            self.late, self._late_batch = [copy(0)], self._batches
        size, is_late = self._first[0].nbytes, self._batches > _EARLY_CALLS
        is_skipped = size > _EXTREME_BYTES and is_late and self._batches % _STRIDE
        if is_skipped or size > _SIGNATURE_BYTES:
            return
        for number in list(site.paths)[:_EXTREME_ARRAYS]:
            if 0 < self._first[0].arrays[number].nbytes <= _EXTREME_BYTES:
                self._follow_extremes(number, arrays[number], batch, copy)

    def _draw(self, members: int, copy: Callable[[int], Recording[SomeSite]]) -> None:
        room = min(max(_SIGNATURE_BYTES // max(self._first[0].nbytes, 1), 1), _CALLS)
        tickets = self._rng.random(members)
        for member in np.argsort(-tickets)[:room].tolist():
            is_full = len(self._drawn) == room
            if is_full and tickets[member] <= self._drawn[0][0]:
                break
            entry = tickets[member], self._count + member, copy(member)
            (heapq.heapreplace if is_full else heapq.heappush)(self._drawn, entry)
        self._count += members

    def _follow_extremes(
        self,
        number: int,
        array: np.ndarray,
        batch: Sequence[int],
        copy: Callable[[int], Recording[SomeSite]],
    ) -> None:
        values = array.real.astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        for kind, scores in enumerate((values, -values, -np.abs(values))):
            best = np.fmax.reduce(scores, axis=None)
            if best > self._extremes.get((number, kind), (-np.inf,))[0]:
                index = np.argwhere(scores == best)[0][: len(batch)]
                member = int(np.ravel_multi_index(tuple(index), batch)) if batch else 0
                self._extremes[number, kind] = best, copy(member)


def _member(
    site: SomeSite, arrays: Sequence[np.ndarray], batch: Sequence[int], member: int
) -> Recording[SomeSite]:
    index = np.unravel_index(member, batch) if batch else ()
    return Recording(site, [np.array(x[_within(index, x.shape)]) for x in arrays])


def _within(index: Sequence[np.intp], shape: Sequence[int]) -> tuple[int, ...]:
    """An array that a `vmap` does not map has one entry for all members."""
    return tuple(min(int(i), size - 1) for i, size in zip(index, shape, strict=False))


@dataclasses.dataclass
class Usage:
    """Paths of a rule's leaves. A set is empty if the program gave no sign.

    Attributes:
        inputs: The inputs that had a tangent.
        pushed: Of several outputs, those for which the rule gave a tangent.
        pulled: Of several outputs, those that got a cotangent.
    """

    inputs: set[str] = dataclasses.field(default_factory=set)
    pushed: set[str] = dataclasses.field(default_factory=set)
    pulled: set[str] = dataclasses.field(default_factory=set)


class Log(Generic[SomeSite]):
    """What is known of one rule, or of one gradient.

    Attributes:
        reference: The function to whose derivative a rule is held, if not its own.
        count: How often it ran. Each member of a `vmap` counts.
        samples: The kept calls, by signature.
        alarmed: The first call whose alarm was set.
        is_partial: Whether some signatures found no room.
        usage: What the program differentiated, in any call.
        problems: Why calls could not be kept, by their kind.
    """

    def __init__(
        self, definition: Definition, seed: int, reference: Function | None = None
    ) -> None:
        self.definition, self.reference = definition, reference
        self.count, self.is_partial = 0, False
        self.samples: dict[Signature, Sample[SomeSite]] = {}
        self.alarmed: Recording[SomeSite] | None = None
        self.usage = Usage()
        self.problems: dict[Hashable, str] = {}
        self._kinds: dict[Hashable, Signature] = {}
        self._rng, self._newcomers = np.random.default_rng(seed), 0

    @property
    def problem(self) -> str:
        """Why no call is kept of some kind, or ""."""
        missing = (x for kind, x in self.problems.items() if kind not in self._kinds)
        return next(missing, "")

    def offer(
        self,
        site: SomeSite,
        signature: Signature,
        arrays: Sequence[np.ndarray],
        depth: int,
    ) -> None:
        """Count a call, or a batch with `depth` leading axes, and perhaps keep some."""
        batch = np.broadcast_shapes(*(x.shape[:depth] for x in arrays)) if depth else ()
        if not math.prod(batch):
            return
        self.count += math.prod(batch)
        if site.alarm is not None and not self.alarmed and arrays[site.alarm].any():
            member = int(np.broadcast_to(arrays[site.alarm], batch).argmax())
            self.alarmed = _member(site, arrays, batch, member)
        sample = self.samples.get(signature)
        if sample is None and self._admits(signature):
            sample = self.samples[signature] = Sample(self._rng)
        if sample is not None:
            sample.offer(site, arrays, batch)

    def forget(self) -> None:
        """Drop the calls so far."""
        self.count, self.samples, self.alarmed, self._kinds = 0, {}, None, {}

    def _admits(self, signature: Signature) -> bool:
        """Once full, a late signature displaces an earlier one ever more rarely."""
        if signature.kind not in self._kinds:
            if len(self._kinds) < _KINDS:
                self._kinds[signature.kind] = signature
                return True
            self.problems[None] = (
                f"it ran with more than {_KINDS} different settings, and the later "
                "ones were not kept. Audit a shorter run, or a part of the program."
            )
            return False
        self._newcomers += 1
        spare = [x for x in self.samples if x is not self._kinds[x.kind]]
        held = sum(sample.nbytes for sample in self.samples.values())
        if len(spare) < _SIGNATURES and held < _LOG_BYTES:
            return True
        self.is_partial = True
        if (place := self._rng.integers(self._newcomers)) >= len(spare):
            return False
        del self.samples[spare[place]]
        return True
