// From coordinates to windows and weights. _backends/xla_weights.py does the same.
#ifndef CHAINRAX_LOCATE_H_
#define CHAINRAX_LOCATE_H_

#include "block.h"

namespace {

// Exactly `x` less a whole number of periods, within one period of zero. NaN if `x` is
// not finite.
template <class S>
CHAINRAX_INLINE Vector<S> Remainder(Vector<S> x, S period) {
  constexpr S kExact = 1 << 23;  // Below it, the product has no rounding error.
  if (!Any(~((x > -kExact) & (x < kExact)))) {
    const auto turns = Convert<Vector<int, kLanes<S>>>(x / period);
    return x - Convert<Vector<S>>(turns) * period;
  }
  for (int lane = 0; lane < kLanes<S>; ++lane)
    x[lane] = __builtin_fmod(x[lane], period);
  return x;
}

// Brings points into the domain of a periodic or reflected axis.
template <class S, class T>
CHAINRAX_INLINE Vector<S> Fold(const Axis<T>& axis, Vector<S> x, Vector<S>& sign) {
  const S lower = axis.lower, upper = axis.upper, length = axis.length;
  if (axis.extrapolation == kReflect) {
    Vector<S> y = Remainder<S>(x, 2 * length);
    Mask<S> is_mirrored = y < lower;
    y = y < lower ? 2 * lower - y : y;
    is_mirrored ^= y > upper;
    y = y > upper ? (length - y) + (length + 2 * lower) : y;
    is_mirrored ^= y < lower;
    y = y < lower ? 2 * lower - y : y;
    sign = (is_mirrored & (y != lower) & (y - length != lower)) ? -sign : sign;
    return y;
  }
  Vector<S> y = Remainder<S>(x, length);
  y = y < lower ? y + length : y - length >= lower ? y - length : y;
  if (axis.extrapolation == kPeriodic) return y;
  return ((x == upper) | ((x < lower) & (y == lower))) ? Broadcast<Vector<S>>(upper)
                                                       : y;
}

// Fills in the block's places along one axis, and adds to its states and offsets.
template <class S, class T>
CHAINRAX_OUTLINE void Locate(const Axis<T>& __restrict axis, const S* __restrict coords,
                             Places<T>& __restrict out, Block<T>& block) {
  constexpr int n = kLanes<S>;
  using Reals = Vector<S>;
  using Ints = Vector<int, n>;
  const S lower = axis.lower, upper = axis.upper;
  const S shift = axis.shift, scale = axis.scale, offset = axis.offset;
  const S last_sample = axis.size - 1 - axis.origin, first_sample = -axis.origin;
  const S down = axis.width % 2 ? -0.5 : 0, up = down + 1;
  const int at_an_end = axis.wraps ? kAlone : 0, padded = block.padded;

  for (int p = 0; p < padded; p += n) {
    const Reals given = (Load(coords + p) + shift) * scale + offset;
    Reals x = Clamp(given, lower, upper), sign = Broadcast<Reals>(scale);
    Mask<S> is_filled = x != given;
    if (axis.extrapolation == kFlat) {
      sign = is_filled ? Reals{} : sign;
      is_filled = given != given;
    } else if (axis.extrapolation != kFill && Any(is_filled | (x == upper))) {
      x = Fold<S>(axis, given, sign);
      is_filled = x != x;
      x = Clamp(x, lower, upper);
    }
    Ints state = Convert<Ints>(is_filled) & kFilled;
    if (axis.not_finite == kGivesNan) {
      state |= Convert<Ints>(given - given != 0) & (kFilled | kNan);
    } else if (axis.not_finite != kTakesFill) {
      x = is_filled ? Broadcast<Reals>(axis.not_finite == kReadsLower ? lower : upper)
                    : x;
      sign = is_filled ? Reals{} : sign;
      state = Ints{};
    }
    if (axis.level_ends)
      sign = ((x > first_sample) & (x < last_sample)) ? sign : Reals{};

    // Whole and fraction are exact, which the sum of x and one half would not be.
    const Ints whole = Convert<Ints>(x), index = whole + axis.origin;
    const Reals fraction = x - Convert<Reals>(whole);
    Ints anchor =
        index + Convert<Ints>(fraction < down) - Convert<Ints>(fraction >= up);
    if (axis.rounds_to_even) {
      anchor -= anchor & 1 & Convert<Ints>((fraction == down) | (fraction == up));
    }
    if (axis.last_from_left) {
      anchor += (index == axis.size - 1) & Convert<Ints>(fraction == 0);
    }
    anchor = Clamp(anchor, axis.low, axis.high);
    const Reals t = fraction + Convert<Reals>(index - anchor);

    const Ints start = Clamp(anchor - axis.lead, 0, axis.size - axis.span);
    const Ints piece = anchor - Clamp(anchor, axis.first_inner, axis.last_inner);
    Store(out.t + p, Convert<Vector<T, n>>(t));
    Store(out.sign + p, Convert<Vector<T, n>>(sign));
    Store(out.anchor + p, anchor);
    Store(out.piece + p, piece);
    Store(out.start + p, start);
    Store(block.offset + p, Load<int, n>(block.offset + p) + start * axis.stride);
    state |= (piece != 0) & at_an_end;
    Store(block.state + p, Load<int, n>(block.state + p) | state);
  }
}

// One tap's weight. `factor(k)` is that of the k-th power of t.
template <class V, class Factor>
CHAINRAX_INLINE V Polynomial(int powers, V t, Factor factor) {
  V sum = factor(powers - 1);
  for (int k = powers - 2; k >= 0; --k) sum = sum * t + factor(k);
  return sum;
}

// Rounding must not make a B-spline's weight negative.
template <class T>
CHAINRAX_INLINE T LeastWeight(const Axis<T>& axis, int order) {
  return axis.is_convex && order == 0 ? 0 : -__builtin_inf();
}

// The weights of one derivative, whose polynomials have this many `Powers`.
template <int Powers, class T>
CHAINRAX_OUTLINE void Weigh(const Axis<T>& __restrict axis, int order, int padded,
                            const Places<T>& __restrict places,
                            Column<T>* __restrict weights) {
  using Reals = Vector<T>;
  const auto& table = axis.table[order];
  const auto least = Broadcast<Reals>(LeastWeight(axis, order));
  const bool looks_up = axis.pieces <= kTableSize<T>;
  const int span = axis.span;
  for (int p = 0; p < padded; p += kLanes<T>) {
    const auto pieces = Convert<Mask<T>>(Load<int, kLanes<T>>(places.piece + p));
    const Reals t = Load(places.t + p);
    Reals scale = Broadcast<Reals>(T(1));
    for (int k = 0; k < order; ++k) scale *= Load(places.sign + p);
    const auto weigh = [&](auto pick) CHAINRAX_LAMBDA {
      for (int tap = 0; tap < span; ++tap) {
        const auto factor = [&](int k) CHAINRAX_LAMBDA { return pick(table[tap][k]); };
        Store(weights[tap] + p, Max(Polynomial(Powers, t, factor), least) * scale);
      }
    };
    if (!Any(pieces)) {
      weigh([](const T* row) CHAINRAX_LAMBDA { return Broadcast<Reals>(row[0]); });
    } else if (looks_up) {
      weigh([&](const T* row) CHAINRAX_LAMBDA { return LookUp(row, pieces); });
    } else {
      weigh([&](const T* row) CHAINRAX_LAMBDA {
        Reals picked = {};
        CHAINRAX_UNROLL
        for (int k = 0; k < kLanes<T>; ++k) {
          picked[k] = row[places.piece[p + k] & (kMaxPieces - 1)];
        }
        return picked;
      });
    }
  }
}

// The weights of every derivative that the plan's terms need.
template <class T>
void WeighAll(const Plan<T>& plan, Block<T>& block) {
  for (int k = plan.band_axis; k < plan.axis_count; ++k) {
    const Axis<T>& axis = plan.axes[k];
    for (int order = 0; order < axis.width; ++order) {
      if (!(axis.orders >> order & 1)) continue;
      WithConstant<kMaxWidth>(axis.width - order, [&](auto powers) CHAINRAX_LAMBDA {
        Weigh<powers>(axis, order, block.padded, block.PlacesAlong(k),
                      block.WeightsAlong(k)[order]);
      });
    }
  }
}

}  // namespace

#endif
