// The prefilter along one axis: a recursive filter each way, then a correction of low
// rank near the ends. CHAINRAX_ISA names the build.
#include "kernel.h"

namespace {

using namespace chainrax;

template <class T, bool IsContiguous>
void SolveLines(const Filter<T>& filter, const Lines<T>& lines) {
  const int lanes = lines.lanes;
  const int64_t size = filter.size, gap = IsContiguous ? 1 : lines.lane_step;
  const T pole = filter.pole, gain = filter.gain;
  const auto edge_row = [&](int64_t k) {
    return lines.data + (k < filter.edge / 2 ? k : size - filter.edge + k) * lines.step;
  };

  T sums[kMaxRank][kMaxLanes];
  for (int r = 0; r < filter.rank; ++r) {
    T* __restrict sum = sums[r];
    for (int lane = 0; lane < lanes; ++lane) sum[lane] = 0;
    for (int64_t k = 0; k < filter.edge; ++k) {
      const T factor = filter.read[k * filter.rank + r];
      const T* __restrict row = edge_row(k);
      for (int lane = 0; lane < lanes; ++lane) sum[lane] += factor * row[lane * gap];
    }
  }

  T carry[kMaxLanes];
  for (int lane = 0; lane < lanes; ++lane) carry[lane] = 0;
  for (int64_t k = 0; k < size; ++k) {
    T* __restrict row = lines.data + k * lines.step;
    for (int lane = 0; lane < lanes; ++lane) {
      row[lane * gap] = carry[lane] = gain * row[lane * gap] + pole * carry[lane];
    }
  }
  // What the first pass would go on to give past the end sums to this.
  for (int lane = 0; lane < lanes; ++lane) carry[lane] *= pole / (1 - pole * pole);
  for (int64_t k = size - 1; k >= 0; --k) {
    T* __restrict row = lines.data + k * lines.step;
    for (int lane = 0; lane < lanes; ++lane) {
      row[lane * gap] = carry[lane] = row[lane * gap] + pole * carry[lane];
    }
  }

  for (int64_t k = 0; k < filter.edge; ++k) {
    T* __restrict row = edge_row(k);
    for (int r = 0; r < filter.rank; ++r) {
      const T factor = filter.write[k * filter.rank + r];
      for (int lane = 0; lane < lanes; ++lane)
        row[lane * gap] += factor * sums[r][lane];
    }
  }
}

template <class T>
void Dispatch(const Filter<T>& filter, const Lines<T>& lines) {
  constexpr int kShort = 128, kLanes = 16;
  if (lines.lane_step == 1) return SolveLines<T, true>(filter, lines);
  if (filter.size > kShort || lines.lanes > kLanes)
    return SolveLines<T, false>(filter, lines);
  // Short lines are mostly ends, and all those passes are worth a transposed copy.
  T tile[kShort * kLanes];
  const auto each = [&](auto copy) {
    for (int lane = 0; lane < lines.lanes; ++lane) {
      for (int k = 0; k < filter.size; ++k) {
        copy(tile[k * kLanes + lane],
             lines.data[lane * lines.lane_step + k * lines.step]);
      }
    }
  };
  each([](T& cell, T& element) { cell = element; });
  SolveLines<T, true>(filter, {tile, kLanes, 1, lines.lanes});
  each([](T& cell, T& element) { element = cell; });
}

}  // namespace

namespace chainrax::CHAINRAX_ISA {
void Solve(const Filter<float>& filter, const Lines<float>& lines) {
  Dispatch(filter, lines);
}
void Solve(const Filter<double>& filter, const Lines<double>& lines) {
  Dispatch(filter, lines);
}
}  // namespace chainrax::CHAINRAX_ISA
