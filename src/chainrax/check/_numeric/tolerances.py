"""Every threshold that can decide a verdict, with the case that needs it.

A name in brackets is a case in tests/check. A unit is the size of what is moved.
"""

DOUBLE = 2.0**-52
SINGLE = 2.0**-23


def default_rtol(eps: float, *, loops: bool) -> float:
    """The relative error that a right rule may have. A solver's exceeds rounding."""
    if eps > SINGLE:
        return 2 * eps
    if eps > DOUBLE:
        return 5e-4 if loops else 2e-5
    return 1e-6 if loops else 1e-8


# Steps
QUICK_STEP = 3e-4  # In units: where truncation and rounding meet in float64.
QUICK_STEP_NARROW = 0.05  # The same for a function that keeps a lower precision.
FINEST_STEP = 1e-12  # In units: fine enough to stay beside a kink [clip_beside_bound].
FINEST_STEP_NARROW = 8, 0.02  # So many spacings, but at most so many units [half_scan].
ORIGIN_STEP = 1e-6  # Zero has no size, so steps go this much finer [decay_from_zero].
SOLVER_STEP = 1 / 8  # In units: further away, a solver may never stop [fixed_point].
WIDE_STEP = 0.1  # In units: its secant is the scale of a stationary point [minimum].
STEP_RATIO = 0.9  # The log of the ratio of steps, irrational to avoid aliasing.
STEP_COUNT = 12, 60  # Enough windows to see a trend, and a bound on the cost.
MAX_TURNS = 100_000  # A step can keep a while loop from ever converging.

# Reading the differences
RESOLVED = 0.05  # The relative error below which a window has seen the slope.
CLEAR = 200  # A change of so many roundings is no noise.
JUMP_SPREAD = 0.02  # How much a jump may vary over the five finest steps.
KINK_SPREAD = 0.05  # How much a kink may vary over the last four clear windows.
PLATEAU_WIDTH = 1e-3  # In units: a narrower one is a solver's stair [bisection].
PLATEAU_SLOPE = 50  # A slope of so many roundings would have shown on it [rounding].
CANCELLATION = 1e3  # Errors that grow so much at finer steps are no feature of f.

# Agreement
SAFETY = 5  # Error estimates are rough: numbers differ if this many of them apart.
LEAF_ROUNDINGS = 8  # Small elements inherit so many roundings of the largest one.
LEAF_ROUNDING_DOUBLE = 1e-13  # The same in float64, as a part of it [sharp_attention].
COARSE_WINDOW = 1e-6  # A window this precise can overrule finer ones [naive_softplus].
COARSE_WINDOW_SOLVER = 1e-3  # The same where a solver may be at work [bisection].
STAIRCASE = 0.3  # The relative slack up to which stairs still show a trend.
TREND_GAP = 2e-3  # A smaller relative gap is not worth the many samples of a trend.
STAIR_GAP = 0.05  # The same where the slope is measured sharply [odeint].
TREND_WIDTH = 0.4  # In units: as many stairs as can be had without nearing zero.
TREND_SAMPLES = 32, 256  # To tell stairs from a curve, and to average them away.
UNROLLED_SOLVER = 8  # So many comparisons may be a bisection written as a Python loop.
CONSTANT_ROUNDINGS = 1e3  # Cancellation can magnify a constant's rounding so much.
NEGLIGIBLE = 1e4  # In roundings of the largest leaf's slope: a zero [key bias].
BLURRED = 0.02  # Agreement proves nothing if the slack is a larger part of the slope.
ROUNDINGS = 30  # Relative limits rise to so many spacings in half precision.
SATURATED = 1e-11  # A relative change of the value too small to show [saturated_tanh].
DISPUTED = 0.25  # Autodiff this far from the rule spoils a pass by saturation.
HALF_TOLERANCE = 2.0**-7  # The most by default, so that noise can be added below 2%.
SAFETY_HALF_CONSTANTS = 3  # With more, a few rounded constants would excuse 2%.
PARTS = 4  # Of the outputs, each way: faults of both signs cancel in their sum.
SHARP = 0.016  # A leaf that resolves no smaller fault gets an aligned comparison.

# Running foreign code in another precision than the user's
STAND_IN = 2 * HALF_TOLERANCE  # How far its results may be from the user's own.
SMALL_MOVE_BEND = 0.05  # Hidden rounding bends a small move by about its own size.

# Fits, for a function that keeps half precision
FIT_SAMPLES = 24  # For each width: enough to estimate the scatter around six terms.
FIT_MOST, FIT_BUDGET = 6144, 2**22  # The most samples, and samples times elements.
FIT_GOAL = 1.2e-3  # The relative error at which a slip of 2% fails for sure.
FIT_CLEAR = 0.02  # A gap that is known to this part of itself needs no more samples.
FIT_HOPELESS = 0.05  # If all the samples would resolve no less, none more are taken.
FIT_RATIO = 3  # Of two widths: a kink's bias changes enough to show.
FIT_REACH = 100  # In units: a small bias needs steps far beyond its own size.
FIT_FINEST = 2  # In spacings: a narrower width has too few points to fit.
FIT_SPREAD = 0.3  # Enough to shake a loss by a spacing [cross_entropy].
FIT_STAIRS = 8  # A polynomial follows so many stairs, where it should average them.

# Directions
ELEMENTS = 48  # A leaf up to this size is moved one element at a time.
ELEMENTS_LARGE_MODEL = 4  # The same in a large model, since each costs several calls.
LARGE_MODEL = 24, 50_000  # More leaves or more elements than this make a model large.
CONFIRMATIONS = 2  # After so many wrong elements, the others get only quick steps.
ELEMENT_SLACK = 50  # Slack of more tolerances of one element would hide its fault.
ELEMENT_GAP = 3  # A gap of so many starts the search for that element [one_in_many].
SAMPLE = 12  # The elements on which a cause is tested.
CAUSE_FIT = 0.1  # A cause may leave only this part of the difference unexplained.
SIMPLE_FACTOR = 1e-4  # One element shows a factor only if it is this near to n or 1/n.
SAME_PRODUCT = 1e-5  # Two inner products this close are no coincidence.

# Assumptions
LOOSEST, TIGHTEST = 0.11, 1e-13  # The constants that can be a solver's tolerance.
LOOSEST_STEP = 1.1e-3  # The same for an integrator, where they look like any other.
TIGHTEST_STEP_NARROW = 1e-9  # Below this, a float32 tableau makes the steps tiny.
NUDGE = 1e-6  # Changes a result through arithmetic, but hardly ever through a branch.
TIGHTENINGS = 1e-5, 1e-2  # The second is for a solver that cannot reach the first.
SOLVER_ERROR = 1e3  # In tolerances: what a tightened solver may leave in a derivative.
SOLVER_ERROR_LIMIT = 1e-3  # But never more than this, so that a fault of 1% shows.
SWEEP = 1, 0.97, 0.94, 0.91, 0.88, 0.85  # Few solvers need a turn more for each.
MORE_TURNS = 16  # A loop that has gained one digit then gains all.
UNCONVERGED = 0.1  # A loop whose further turns change the value more is no solver.
VANISHING = 0.05  # What shrinks so much in a tighter solver is zero in an exact one.
FORGOTTEN = 1e-6  # Moved by its own size, a first guess changes the value by no more.
KEY_COUNT, KEY_BUDGET = (256, 2**15), 2**19  # Keys for a mean, and keys times elements.
KEY_BATCH = 2**16  # The elements that are drawn at once.
KEY_STEP = 0.15  # In units: wide, since the variance of a jump's slope falls with it.
KEY_HALVINGS, KEY_JUMP = 30, 1e-4  # A smooth rise keeps a billionth, and a jump more.
PHASE_EFFECT = 1e-6  # A phase that changes the value by a smaller part does not count.
MAX_PHASES = 1024  # Each vector costs two decompositions.

# Cotangents
OUTPUT_GROUPS = 6  # Outputs get cotangents of their own, in at most so many groups.
OUTPUT_BOOST = 1e3, 1e8  # From and up to this ratio, small outputs get more weight.

# The contract
WIDENED_ROUNDINGS = 100  # Two programs for one value may differ by so many spacings.
NARROW_ROUNDINGS = 10  # The same for what the two modes store in a leaf's own dtype.
NONLINEAR = 1e-3  # Gating or clipping a cotangent changes far more than this.
NONLINEAR_SOLVER = 20  # In tolerances: a solver stops elsewhere for each cotangent.
REPEATS = 3  # A small random mask can come out the same once or twice.
VMAP_GAP = 0.1  # Only a gross change under vmap cannot be another order of rounding.
DIGITS_LOST = 0.25  # A rule this far from itself in float64 gets a note.
