// From a point's coordinates to its coefficients and their weights.

struct Place {
  int anchor;
  Real t, sign;
  bool is_filled, is_nan;
};

// The same steps as `_place` in _backends/xla_weights.py.
template <int K>
DEVICE Place Locate(Coord given) {
  constexpr Axis a = kAxes[K];
  constexpr Coord lower = a.lower, upper = a.upper, length = a.length;
  if constexpr (a.shift != 0 || a.scale != 1 || a.offset != 0) {
    given = (given + Coord(a.shift)) * Coord(a.scale) + Coord(a.offset);
  }
  Coord x = given;
  Real sign = a.scale;
  bool is_filled = !(x >= lower && x <= upper);
  if constexpr (a.extrapolate == kFlat) {
    if (is_filled) sign = 0;
    is_filled = isnan(x);
  } else if constexpr (a.extrapolate != kFill) {
    is_filled = !isfinite(x);
    if (is_filled) x = lower;
    constexpr Coord period = a.extrapolate == kReflect ? 2 * a.length : a.length;
    Coord y = x > -period && x < period ? x : fmod(x, period);
    if constexpr (a.extrapolate == kReflect) {
      bool is_mirrored = false;
      const auto mirror = [&](Coord image) { y = image, is_mirrored = !is_mirrored; };
      if (y < lower) mirror(Coord(2 * a.lower) - y);
      if (y > upper) mirror((length - y) + Coord(a.length + 2 * a.lower));
      if (y < lower) mirror(Coord(2 * a.lower) - y);
      if (is_mirrored && y != lower && y - length != lower) sign = -sign;
    } else {
      y = y < lower ? y + length : y - length >= lower ? y - length : y;
      if (a.extrapolate == kWrap && (x == upper || (x < lower && y == lower)))
        y = upper;
    }
    x = y;
  }
  if (is_filled) x = a.not_finite == kTakesUpper ? upper : lower;
  x = min(max(x, lower), upper);
  const bool is_nan = a.not_finite == kTakesNan && !isfinite(given);
  if constexpr (a.not_finite == kTakesLower || a.not_finite == kTakesUpper) {
    if (is_filled) sign = 0;
    is_filled = false;
  }
  if (a.level_ends && !(x > Coord(-a.origin) && x < Coord(a.size - 1 - a.origin))) {
    sign = 0;
  }

  Coord whole = a.ties_to_even ? rint(x) : floor(x);
  if (a.width % 2 && !a.ties_to_even && x - whole >= Coord(0.5)) whole += 1;
  const int index = int(whole) + a.origin;
  int anchor = min(max(index, a.first_anchor), a.last_anchor);
  if (a.last_from_left && index == a.size - 1 && x == whole) anchor -= 1;
  const Coord t = (x - whole) + Coord(index - anchor);
  return {anchor, Real(t), sign, is_filled || is_nan, is_nan};
}

// The stored coefficients that a point reads along one axis.
struct Window {
  int offset[kMaxWidth];
  Real weight[kMaxWidth][kMaxWidth];  // By derivative and coefficient.
  // By derivative, a bit for each coefficient that a tap with a weight reads. Only
  // those let a NaN in. At an end, the weights of two taps may cancel in one
  // coefficient.
  unsigned counts[kMaxWidth];
};

template <int K>
DEVICE void Weigh(const Place& place, Window& window) {
  constexpr Axis a = kAxes[K];
  // Rounding may not decide which taps count. A weight has roots only where 2t is
  // whole, and there one that is not zero is at least 1/3840.
  const Real least = 2 * place.t == floor(2 * place.t) ? Real(1e-5) : 0;
  Real chain = 1;
  CHAINRAX_UNROLL
  for (int order = 0; order <= a.highest_order; ++order, chain *= place.sign) {
    window.counts[order] = 0;
    CHAINRAX_UNROLL
    for (int tap = 0; tap < a.width; ++tap) {
      Real w = kPolynomials[K][order][tap][a.width - 1 - order];
      CHAINRAX_UNROLL
      for (int power = a.width - 2 - order; power >= 0; --power) {
        w = w * place.t + kPolynomials[K][order][tap][power];
      }
      window.counts[order] |= unsigned(chain != 0 && max(w, -w) >= least) << tap;
      window.weight[order][tap] = order ? w * chain : a.is_convex ? max(w, Real(0)) : w;
    }
  }
  CHAINRAX_UNROLL
  for (int tap = 0; tap < a.width; ++tap) {
    window.offset[tap] = place.anchor - a.lead + tap;
  }
}

// Moves the weights of the taps beyond an end to the coefficients that define them.
template <int K>
DEVICE void Fold(const Edge& edge, Window& window) {
  constexpr Axis a = kAxes[K];
  CHAINRAX_UNROLL
  for (int order = 0; order <= a.highest_order; ++order) {
    Real folded[a.width] = {};
    unsigned counts = 0;
    CHAINRAX_UNROLL
    for (int tap = 0; tap < a.width; ++tap) {
      const Real w = window.weight[order][tap];
      if (window.counts[order] >> tap & 1) counts |= edge.feeds[tap];
      CHAINRAX_UNROLL
      for (int k = 0; k < a.width; ++k) folded[k] += w * edge.factor[tap][k];
    }
    window.counts[order] = counts;
    CHAINRAX_UNROLL
    for (int k = 0; k < a.width; ++k) window.weight[order][k] = folded[k];
  }
  CHAINRAX_UNROLL
  for (int k = 0; k < a.width; ++k) window.offset[k] = edge.source[k];
}

struct Point {
  Window windows[kRank];
  bool is_filled = false, is_nan = false;
};

template <int K = 0>
DEVICE void FindWindows(const Pack<Coord, kRank>& coords, Point& point) {
  if constexpr (K < kRank) {
    constexpr Axis a = kAxes[K];
    const Place place = Locate<K>(coords.at[a.column]);
    point.is_filled |= place.is_filled, point.is_nan |= place.is_nan;
    Window& window = point.windows[K];
    Weigh<K>(place, window);
    const bool is_past = place.anchor > a.last_inner;
    if (is_past || place.anchor < a.first_inner) {
      const int inner = is_past ? a.last_inner - a.first_inner + 1 : 0;
      Fold<K>(kEdges[a.first_edge + (place.anchor - inner - a.first_anchor)], window);
    }
    CHAINRAX_UNROLL
    for (int k = 0; k < a.width; ++k) window.offset[k] *= a.stride;
    FindWindows<K + 1>(coords, point);
  }
}

// The terms are the summed derivatives, and then the probed ones.
constexpr int kTerms = kOrders + kProbes;

// One coefficient, and what each term makes of it.
struct Tap {
  int offset;
  Real weight[kTerms];
  bool counts[kTerms];
};

// `x[k]`. An index that is no constant would move the array from registers to memory.
template <int N, class T>
DEVICE T Pick(const T* x, int k) {
  T picked = x[0];
  CHAINRAX_UNROLL
  for (int j = 1; j < N; ++j) {
    const T other = x[j];
    picked = j == k ? other : picked;
  }
  return picked;
}

// The first kLooped axes get real loops, which bounds the size of the code at any rank.
template <int K = 0, class Visit>
DEVICE void ForEachTap(const Point& point, const Tap& outer, Visit visit) {
  if constexpr (K == kRank) {
    visit(outer);
  } else {
    constexpr int width = kAxes[K].width;
    const Window& window = point.windows[K];
#pragma unroll(K < kLooped ? 1 : width)
    for (int k = 0; k < width; ++k) {
      Tap tap;
      tap.offset = outer.offset + Pick<width>(window.offset, k);
      CHAINRAX_UNROLL
      for (int j = 0; j < kTerms; ++j) {
        const int order = kDerivatives[j][K];
        tap.weight[j] = outer.weight[j] * Pick<width>(window.weight[order], k);
        tap.counts[j] = outer.counts[j] & (window.counts[order] >> k & 1);
      }
      ForEachTap<K + 1>(point, tap, visit);
    }
  }
}
