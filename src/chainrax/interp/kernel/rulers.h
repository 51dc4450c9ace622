// What fused.cc and linear.cc share: reading points and rows with AVX2, and telling the
// plans that suit them.
#ifndef CHAINRAX_RULERS_H_
#define CHAINRAX_RULERS_H_

#include <cfloat>

#include "fused.h"

namespace {

using Floats = Vector<float>;
using Ints = Mask<float>;
constexpr int kPoints = kLanes<float>;

CHAINRAX_INLINE Floats Unless(Ints mask, Floats value) {
  return Floats(~mask & Ints(value));
}

// Quicker than `LookUp`, for a table of eight that repeats after four.
CHAINRAX_INLINE Floats LookUpFour(const float* table, Ints index) {
  return _mm256_permutevar_ps(Load(table), __m256i(index));
}

// NaN becomes `low`.
CHAINRAX_INLINE Floats Between(Floats x, Floats low, Floats high) {
  return _mm256_min_ps(_mm256_max_ps(x, low), high);
}

// Asks for the next block's rows of K floats, since a block reads them in a burst.
template <int K>
CHAINRAX_INLINE void PrefetchRows(const float* rows, int64_t p) {
  __builtin_prefetch(rows + (p + kBlock) * K);
  if (K > 2) __builtin_prefetch(rows + (p + kBlock + kPoints / 2) * K);
}

// Between the order of the axes and that of the coordinates.
template <int Rank>
CHAINRAX_INLINE void Reorder(bool is_reversed, Floats (&values)[Rank]) {
  if (!is_reversed) return;
  const Floats first = values[0];
  values[0] = values[Rank - 1];
  values[Rank - 1] = first;
}

CHAINRAX_INLINE bool AreFinite(Floats values) { return !Any(Ints(values - values)); }

// The derivative of a point's index by its coordinate.
CHAINRAX_INLINE Floats SignAt(const Ruler& ruler, Floats given) {
  return Floats((given > ruler.level_below) & (given < ruler.level_above) &
                Ints(ruler.scale));
}

// A tap's weight at degree 1. At an end, t leaves the cell and the spline goes on
// straight, or else `Fades` to zero.
template <bool Fades>
CHAINRAX_INLINE Floats LinearWeight(Floats t, int tap) {
  const Floats straight = tap ? t : 1 - t;
  return Fades ? Floats(_mm256_max_ps(_mm256_min_ps(straight, tap ? 2 - t : 1 + t),
                                      Floats{}))
               : straight;
}

// The derivative of a weight that fades.
CHAINRAX_INLINE Floats FadingSlope(Floats t, int tap) {
  // By the cell that holds t: 0, 1, 2 or -1.
  static constexpr float kSlopes[][kPoints] = {{-1, 0, 0, 1, -1, 0, 0, 1},
                                               {1, -1, 0, 0, 1, -1, 0, 0}};
  return LookUpFour(kSlopes[tap], Convert<Ints>(Floats(_mm256_floor_ps(t))));
}

// The numbers of a block, with zeros to fill its last vector.
inline const float* Padded(const float* numbers, int length, int padded_length,
                           float* copy) {
  __builtin_memcpy(copy, numbers, length * sizeof(float));
  __builtin_memset(copy + length, 0, (padded_length - length) * sizeof(float));
  return copy;
}

// `Length` numbers from each lane's place in `row`, and not one more.
template <int Length>
CHAINRAX_INLINE void ReadStrip(const float* row, const int64_t* at, Floats* parts) {
  if constexpr (Length == 4) {
    const auto strips =
        Strips<float>::Gather([&](int k) CHAINRAX_LAMBDA { return row + at[k]; });
    CHAINRAX_UNROLL
    for (int k = 0; k < 4; ++k) parts[k] = strips.parts[k];
  } else if constexpr (Length == 2) {
    const auto pair = [&](int k) CHAINRAX_LAMBDA {
      double both;
      __builtin_memcpy(&both, row + at[k], sizeof(both));
      return _mm256_set1_pd(both);
    };
    // Blends have more units to run on than the shuffles that would insert them.
    const auto pairs = [&](int k) CHAINRAX_LAMBDA {
      return Floats(_mm256_blend_pd(_mm256_blend_pd(pair(k), pair(k + 1), 0b0010),
                                    _mm256_blend_pd(pair(k + 4), pair(k + 5), 0b1000),
                                    0b1100));
    };
    const Floats a = pairs(0), b = pairs(2);
    parts[0] = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
    parts[1] = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
  } else {
    parts[0] = Floats{row[at[0]], row[at[1]], row[at[2]], row[at[3]],
                      row[at[4]], row[at[5]], row[at[6]], row[at[7]]};
  }
}

// Whether the only term is the spline itself.
inline bool AreValues(Terms list) {
  if (list.count != 1) return false;
  const int* order = list.terms->order;
  return order[kPlane] + order[kRow] + order[kTap] == 0;
}

// Whether term j is the first derivative by coordinate j, for every coordinate.
inline bool AreSlopes(const Plan<float>& plan, Terms list) {
  bool are_slopes = list.count == plan.columns;
  for (int j = 0; j < list.count; ++j) {
    for (int k = 0; k < kAxes; ++k) {
      are_slopes &= list.terms[j].order[k] == (plan.axes[k].column == j);
    }
  }
  return are_slopes;
}

// The next float towards `side`, or one that is not flushed to zero.
inline float Beyond(float x, float side) {
  if (x == 0) return side * FLT_MIN;
  int32_t bits;
  __builtin_memcpy(&bits, &x, sizeof(x));
  bits += x * side > 0 ? 1 : -1;
  __builtin_memcpy(&x, &bits, sizeof(x));
  return x;
}

// Whether windows of degree 1 pass an end of the axis, and read zeros there.
inline bool Fades(const Axis<float>& axis) {
  return axis.high > axis.size - 2 && axis.ghosts->count == 0;
}

// With an origin, t could round into the next cell, and `FadingSlope` would err.
inline bool SuitsLinear(const Axis<float>& axis) {
  return (axis.low == 0 && axis.high == axis.size - 2) || axis.last_from_left ||
         (Fades(axis) && axis.origin == 0);
}

inline void SetRuler(const Axis<float>& axis, Ruler& ruler) {
  const auto real = [](float x) { return Broadcast<Floats>(x); };
  const auto whole = [](int x) { return Broadcast<Ints>(x); };
  const float lower = axis.lower, upper = axis.upper;
  const float first_sample = -axis.origin, last_sample = axis.size - 1 - axis.origin;
  const float first = axis.last_from_left ? Max(lower, first_sample) : lower;
  const float last = axis.last_from_left ? Min(upper, last_sample) : upper;
  const bool is_linear = axis.width == 2;
  ruler.shift = real(axis.shift);
  ruler.scale = real(axis.scale);
  ruler.offset = real(axis.offset);
  ruler.lower = real(lower);
  ruler.upper = real(axis.extrapolation == kPeriodic ? Beyond(upper, -1) : upper);
  ruler.low = real(is_linear ? first_sample : axis.low - axis.origin);
  ruler.high = real(is_linear ? last_sample - 1 : axis.high - axis.origin);
  ruler.level_below = real(axis.level_ends ? first_sample : Beyond(first, -1));
  ruler.level_above = real(axis.level_ends ? last_sample : Beyond(last, 1));
  ruler.first = real(first);
  ruler.last = real(last);
  ruler.to_start = whole(axis.origin - axis.lead);
  ruler.last_start = whole(axis.size - axis.width);
  ruler.stride = whole(axis.stride);
}

// Whether a plan has up to three axes, which are alike and need no more than a `Ruler`.
inline bool SuitsRulers(const Plan<float>& plan) {
  constexpr int kLongest = 1 << 23;  // Up to here, anchors are exact as floats.
  if (plan.axes[kSlice].column >= 0 || plan.axis_count > kAxes) return false;
  const Axis<float>& last = plan.axes[kTap];
  for (int k = plan.band_axis; k < kAxes; ++k) {
    const Axis<float>& axis = plan.axes[k];
    if (axis.width != last.width || axis.extrapolation != last.extrapolation ||
        axis.rounds_to_even != last.rounds_to_even || axis.wraps ||
        axis.first_inner > axis.high || axis.pieces > (axis.width > 2 ? 8 : 4) ||
        axis.size > kLongest || __builtin_abs(axis.origin) > kLongest ||
        (axis.width == 2 && (!SuitsLinear(axis) || Fades(axis) != Fades(last)))) {
      return false;
    }
  }
  return true;
}

}  // namespace

#endif
