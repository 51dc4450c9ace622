"""The findings about a gradient that vanishes or explodes on its way back."""

import dataclasses

import numpy as np

from chainrax._explain.findings.depth import Profile, profiles
from chainrax._explain.place import Place
from chainrax._explain.report import Remark
from chainrax._explain.tape import Tape
from chainrax._support.leaves import norm

# Models that train well stay within a factor of some hundreds.
_LEAST_CHANGE = 1e4
# A step with this share of the whole change, in orders of magnitude, is its one cause.
_ONE_STEP = 0.75
# Less than this share in either half is growth like a power, as of a plain sum.
_EACH_HALF = 0.15

_ADVICE = {
    "vanishing": "Check the scale of the weights, or add a residual path or a norm.",
    "exploding": "Check the scale of the weights or of the step, or clip the gradient.",
}


def remarks(tape: Tape) -> list[Remark]:
    """Those of the first profile that has any, since the others mostly repeat it."""
    for profile in profiles(tape, _LEAST_CHANGE):
        found = []
        for kind, sign in (("exploding", 1), ("vanishing", -1)):
            stretch = _stretch(profile.norms, sign)
            if stretch and not (sign < 0 and _is_meant(profile, tape)):
                found.append(
                    Remark(kind, f"{_tell(profile, *stretch)} {_ADVICE[kind]}")
                )
        if found:
            return found
    return []


def _stretch(norms: np.ndarray, sign: int) -> tuple[int, int] | None:
    """The cuts between which the norm grows, or with -1 shrinks, too much."""
    # Beyond an overflow or an underflow there is no rate to measure.
    (cuts,) = np.nonzero(np.isfinite(norms) & (norms > 0))
    if len(cuts) < 2:
        return None
    heights = sign * np.log(norms[cuts])
    early, late = _steepest_drop(heights)
    if heights[early] - heights[late] < np.log(_LEAST_CHANGE):
        return None
    # Tilting the heights trims the ends at which hardly anything happens.
    rate = (heights[early] - heights[late]) / (cuts[late] - cuts[early])
    early, late = _steepest_drop(heights + rate / 10 * cuts)
    part = heights[early : late + 1]
    total, steps = part[0] - part[-1], -np.diff(part)
    if steps.max() >= _ONE_STEP * total:
        early += int(steps.argmax())
        return cuts[early], cuts[early + 1]
    first_half = (part[0] - part[len(part) // 2]) / total
    is_steady = _EACH_HALF <= first_half <= 1 - _EACH_HALF
    # Few layers cannot be told from a power, and are not one.
    return (cuts[early], cuts[late]) if is_steady or len(part) < 16 else None


def _steepest_drop(heights: np.ndarray) -> tuple[int, int]:
    """Of all pairs of positions in order, that with the greatest fall in height."""
    late = int(np.argmax(np.maximum.accumulate(heights) - heights))
    return int(np.argmax(heights[: late + 1])), late


def _is_meant(profile: Profile, tape: Tape) -> bool:
    """Whether it is an iteration that forgets its start, and starves no leaf by that.

    A solver does so, and so does a library's own loop, as in `polyval`.
    """
    if not (profile.has_settled or _is_a_library_loop(profile.places(0))):
        return False
    tiny = np.nanmax(profile.norms) / _LEAST_CHANGE
    gradients = [leaf.cotangent.floats for leaf in tape.arguments if leaf.cotangent]
    # The first row of stacked weights is the first layer's.
    rows = [x[0] for x in gradients if x.shape[:1] == profile.norms.shape]
    return all(norm(x) > tiny for x in [*gradients, *rows] if x.size)


def _is_a_library_loop(place: Place) -> bool:
    loops = [level for level in place.levels() if level.turn is not None]
    return bool(loops) and loops[0].library_function() is not None


def _tell(profile: Profile, early: int, late: int) -> str:
    first, last = profile.places(early), profile.places(late)
    start, end = profile.norms[late], profile.norms[early]
    verb, moves = ("explodes", "grows") if end > start else ("vanishes", "falls")
    if turns := _turns_of_one_loop(first, last):
        loop, early, late = turns
        unit, where = "turn", f"across the turns of the {loop.describe()}"
    else:
        unit, where = "layer", f"across the {len(profile.norms)} layers "
        one, other = first.describe(), last.describe()
        where += f"that run {one}" if one == other else f"between {one} and {other}"
    steps = abs(late - early)
    rate = f"by a factor of {(end / start) ** (1 / steps):.3g} "
    rate += f"per {unit}" if steps > 1 else "in that one step"
    return (
        f"The gradient {verb} {where}. From {unit} {late} back to {unit} {early} "
        f"(counting from 0), the norm of the cotangent {moves} from {start:.2g} to "
        f"{end:.2g}, {rate}."
    )


def _turns_of_one_loop(first: Place, last: Place) -> tuple[Place, int, int] | None:
    """The loop in two turns of which these places lie, and those turns."""
    levels = (list(place.levels())[::-1] for place in (first, last))
    for one, other in zip(*levels, strict=False):
        if one.position != other.position:
            break
        if one.turn is not None and other.turn is not None and one.turn != other.turn:
            return dataclasses.replace(one, turn=None), one.turn, other.turn
    return None
