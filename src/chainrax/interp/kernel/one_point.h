// One point at a time, and one coefficient at a time.
//
// The vectorised loops multiply by every weight, and zero times NaN is NaN. A weight is
// zero on a knot, and at an end, where they see a whole window further in. So a point
// with such a weight comes here if it meets a number that is not finite. So does one
// whose window wraps around.
#ifndef CHAINRAX_ONE_POINT_H_
#define CHAINRAX_ONE_POINT_H_

#include "locate.h"

namespace {

// Above the rounding error of a weight, and below any weight on a knot that is not
// zero.
template <class T>
constexpr T kTiny = 1e-5;

// The stored coefficients that a point reads along one axis, and their weights.
template <class T>
struct Sources {
  int count, offset[kMaxWidth * kMaxSources];
  T weight[kMaxWidth * kMaxSources];

  // Keeps those whose index is from `begin` to before `end`.
  CHAINRAX_OUTLINE void Find(const Axis<T>& axis, const Places<T>& places, int order,
                             int p, int begin, int end) {
    count = 0;
    const auto add = [&](int at, T factor) {
      if (at >= begin && at < end)
        offset[count] = at * axis.stride, weight[count++] = factor;
    };
    const int before = Max(axis.lead - axis.low, 0);
    // Only on a knot, or halfway to the next, is a weight zero without rounding.
    const bool is_on_knot = 2 * places.t[p] == int(2 * places.t[p]);
    T scale = 1;
    for (int k = 0; k < order; ++k) scale *= places.sign[p];
    CHAINRAX_ROLLED
    for (int tap = 0; tap < axis.width; ++tap) {
      const auto factor = [&](int k) { return axis.table[order][tap][k][0]; };
      const T value = Polynomial(axis.width - order, places.t[p], factor);
      const T own = Max(value, LeastWeight(axis, order)) * scale;
      if (scale == 0 || (is_on_knot && value < kTiny<T> && value > -kTiny<T>)) continue;
      const int at = places.anchor[p] - axis.lead + tap;
      if (at >= 0 && at < axis.size) {
        add(at, own);
        continue;
      }
      const Ghost<T>& ghost = axis.ghosts[before + (at < 0 ? at : at - axis.size)];
      for (int k = 0; k < ghost.count; ++k)
        add(ghost.sources[k], own * ghost.factors[k]);
    }
  }
};

// The coefficients in a band that one term reads at one point.
template <class T>
class Reach {
 public:
  CHAINRAX_OUTLINE Reach(const Plan<T>& plan, const Block<T>& block, const Term& term,
                         int p, const Band& band) {
    for (int k = 0; k < plan.axis_count; ++k) {
      const Axis<T>& axis = plan.axes[k];
      if (axis.column < 0) continue;
      Sources<T>& sources = k == kTap ? taps_ : outer_[outer_count_++];
      sources.Find(axis, block.PlacesAlong(k), term.order[k], p,
                   k == band.axis ? band.begin : 0,
                   k == band.axis ? band.end : axis.size);
      is_empty_ |= !sources.count;
    }
  }

  // Calls `visit(offset, weight, taps)` for each row.
  template <class Visit>
  CHAINRAX_INLINE void ForRows(Visit visit) const {
    if (is_empty_) return;
    // Entry k + 1 of these holds the axes up to k, so a step redoes only those that
    // move.
    int at[kMaxAxes] = {}, offset[kMaxAxes];
    T weight[kMaxAxes];
    offset[0] = 0, weight[0] = 1;
    for (int k = 0; k >= 0;) {
      CHAINRAX_ROLLED
      for (; k < outer_count_; ++k) {
        offset[k + 1] = offset[k] + outer_[k].offset[at[k]];
        weight[k + 1] = weight[k] * outer_[k].weight[at[k]];
      }
      visit(offset[k], weight[k], taps_);
      while (--k >= 0 && ++at[k] == outer_[k].count) at[k] = 0;
    }
  }

 private:
  Sources<T> taps_, outer_[kMaxAxes - 1];
  int outer_count_ = 0;
  bool is_empty_ = false;
};

// Calls `use(channel, value)` with one term's value in each channel.
template <class T, class Use>
void ForChannels(const Plan<T>& plan, const Block<T>& block, const Term& term, int p,
                 const T* data, Use use) {
  const Band everywhere = {plan.band_axis, 0, plan.axes[plan.band_axis].size};
  const Reach<T> reach(plan, block, term, p, everywhere);
  const auto sum_channels = [&](auto sum, int first) {
    using Pixel = decltype(sum);
    reach.ForRows([&](int row, T weight, const Sources<T>& taps) CHAINRAX_LAMBDA {
      Pixel line = {};
      CHAINRAX_ROLLED
      for (int x = 0; x < taps.count; ++x) {
        line = line + Pixel::At(data + row + taps.offset[x] + first) * taps.weight[x];
      }
      sum = sum + line * weight;
    });
    T sums[Pixel::kHead];
    sum.Write(sums);
    for (int c = 0; c < Pixel::kHead; ++c) use(first + c, sums[c]);
  };
  int c = 0;
  for (; c + kLanes<T> <= plan.channels; c += kLanes<T>)
    sum_channels(Run<T, kLanes<T>>(), c);
  for (; c < plan.channels; ++c) sum_channels(Run<T, 1>(), c);
}

// In these three, `values`, `out` and `slopes` are the point's own.
template <class T>
CHAINRAX_OUTLINE void GatherOne(const Plan<T>& plan, const Block<T>& block, int p,
                                const T* data, const Column<T>* weights, T* out) {
  for (int c = 0; c < plan.channels; ++c) out[c] = 0;
  for (int j = 0; j < plan.summed.count; ++j) {
    const T weight = weights ? weights[j][p] : 1;
    if (weight == 0) continue;
    ForChannels(plan, block, plan.summed.terms[j], p, data,
                [&](int c, T value) { out[c] += weight * value; });
  }
}

template <class T>
CHAINRAX_OUTLINE void ProbeOne(const Plan<T>& plan, const Block<T>& block, int p,
                               const T* data, const T* values, T* slopes) {
  const bool is_masked = CountZeros(values, plan.channels) == plan.channels;
  for (int j = 0; j < plan.probed.count; ++j) {
    slopes[j] = 0;
    if (is_masked || plan.probed.terms[j].vanishes) continue;
    ForChannels(plan, block, plan.probed.terms[j], p, data, [&](int c, T value) {
      if (values[c] != 0) slopes[j] += values[c] * value;
    });
  }
}

template <class T>
CHAINRAX_OUTLINE void ScatterOne(const Plan<T>& plan, const Block<T>& block, int p,
                                 const T* __restrict values, const Column<T>* weights,
                                 const Band& band, T* __restrict sums) {
  const int channels = plan.channels;
  for (int j = 0; j < plan.summed.count; ++j) {
    const T factor = weights ? weights[j][p] : 1;
    if (factor == 0) continue;
    const Reach<T> reach(plan, block, plan.summed.terms[j], p, band);
    reach.ForRows([&](int row, T weight, const Sources<T>& taps) CHAINRAX_LAMBDA {
      CHAINRAX_ROLLED
      for (int x = 0; x < taps.count; ++x) {
        T* const target = sums + row + taps.offset[x];
        const T share = factor * weight * taps.weight[x];
        for (int c = 0; c < channels; ++c) target[c] += values[c] * share;
      }
    });
  }
}

}  // namespace

#endif
