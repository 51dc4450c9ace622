// One point at a time, and one coefficient at a time.
//
// The vectorised loops see a window at an end as a whole one further in, with folded
// weights. Some of those are zero, and zero times NaN is NaN. So a point at an end
// comes here if it meets a number that is not finite. So does one whose window wraps
// around.
#ifndef CHAINRAX_ONE_POINT_H_
#define CHAINRAX_ONE_POINT_H_

#include "locate.h"

namespace {

// The stored coefficients that a point reads along one axis, and their weights.
template <class T>
struct Sources {
  int count = 0, index[kMaxWidth * kMaxSources];
  T weight[kMaxWidth * kMaxSources];

  Sources(const Plan<T>& plan, const Block<T>& block, const Term& term, AxisName name,
          int p) {
    const Axis<T>& axis = plan.axes[name];
    if (axis.column < 0) {
      Add(0, 1);
      return;
    }
    const Places<T>& places = block.places[name];
    const int order = term.order[name], before = Max(axis.lead - axis.low, 0);
    T scale = 1;
    for (int k = 0; k < order; ++k) scale *= places.sign[p];
    for (int tap = 0; tap < axis.width; ++tap) {
      const auto factor = [&](int k) { return axis.table[order][tap][k][0]; };
      const T value = Polynomial(axis.width - order, places.t[p], factor);
      const T own = Max(value, LeastWeight(axis, order)) * scale;
      const int at = places.anchor[p] - axis.lead + tap;
      if (at >= 0 && at < axis.size) {
        Add(at, own);
        continue;
      }
      const Ghost<T>& ghost = axis.ghosts[before + (at < 0 ? at : at - axis.size)];
      for (int k = 0; k < ghost.count; ++k)
        Add(ghost.sources[k], own * ghost.factors[k]);
    }
  }

  void Add(int at, T factor) { index[count] = at, weight[count++] = factor; }
};

// Calls `visit(offset, weight)` for each coefficient in the band that a term reads.
template <class T, class Visit>
CHAINRAX_INLINE void ForSources(const Plan<T>& plan, const Block<T>& block,
                                const Term& term, int p, const Band& band,
                                Visit visit) {
  const Sources<T> planes(plan, block, term, kPlane, p),
      rows(plan, block, term, kRow, p), taps(plan, block, term, kTap, p);
  const Axis<T>* axes = plan.axes;
  const int slice = axes[kSlice].column < 0 ? 0 : block.places[kSlice].start[p];
  for (int z = 0; z < planes.count; ++z) {
    for (int y = 0; y < rows.count; ++y) {
      const int along = band.axis == kPlane ? planes.index[z] : rows.index[y];
      if (along < band.begin || along >= band.end) continue;
      const int row = slice * axes[kSlice].stride +
                      planes.index[z] * axes[kPlane].stride +
                      rows.index[y] * axes[kRow].stride;
      const T weight = planes.weight[z] * rows.weight[y];
      for (int x = 0; x < taps.count; ++x) {
        visit(row + taps.index[x] * plan.channels, weight * taps.weight[x]);
      }
    }
  }
}

// Calls `use(channel, value)` with one term's value in each channel.
template <class T, class Use>
void ForChannels(const Plan<T>& plan, const Block<T>& block, const Term& term, int p,
                 const T* data, Use use) {
  constexpr int kMost = 64;
  const Band everywhere = {plan.band_axis, 0, plan.axes[plan.band_axis].size};
  for (int first = 0; first < plan.channels; first += kMost) {
    const int count = Min(kMost, plan.channels - first);
    T sums[kMost] = {};
    ForSources(plan, block, term, p, everywhere, [&](int offset, T weight) {
      for (int c = 0; c < count; ++c) sums[c] += weight * data[offset + first + c];
    });
    for (int c = 0; c < count; ++c) use(first + c, sums[c]);
  }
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
  for (int j = 0; j < plan.probed.count; ++j) {
    slopes[j] = 0;
    if (plan.probed.terms[j].vanishes) continue;
    ForChannels(plan, block, plan.probed.terms[j], p, data,
                [&](int c, T value) { slopes[j] += values[c] * value; });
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
    ForSources(plan, block, plan.summed.terms[j], p, band, [&](int offset, T weight) {
      for (int c = 0; c < channels; ++c)
        sums[offset + c] += factor * values[c] * weight;
    });
  }
}

}  // namespace

#endif
