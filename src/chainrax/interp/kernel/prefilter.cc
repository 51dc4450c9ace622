// The prefilter along one axis: for each pole a recursive filter each way, and then a
// correction of low rank near the ends. CHAINRAX_ISA names the build.
#include "kernel.h"
#include "simd.h"

namespace {

using namespace chainrax;

// Filters `lanes` lines that lie side by side. `from` may be `to`.
template <class T>
void SolveLanes(const Filter<T>& filter, const T* from, T* to, int64_t step,
                int lanes) {
  const int64_t size = filter.size;
  const auto edge_row = [&](int64_t k) {
    return (k < filter.edge / 2 ? k : size - filter.edge + k) * step;
  };

  alignas(64) T sums[kMaxRank][kMaxLanes], carry[kMaxLanes];
  for (int r = 0; r < filter.rank; ++r) {
    for (int lane = 0; lane < lanes; ++lane) sums[r][lane] = 0;
  }
  for (int64_t k = 0; k < filter.edge; ++k) {
    const T* row = from + edge_row(k);
    for (int r = 0; r < filter.rank; r += 2) {
      const T a = filter.read[k * filter.rank + r],
              b = filter.read[k * filter.rank + r + 1];
      for (int lane = 0; lane < lanes; ++lane) {
        sums[r][lane] += a * row[lane];
        sums[r + 1][lane] += b * row[lane];
      }
    }
  }

  for (int n = 0; n < filter.pole_count; ++n, from = to) {
    const T pole = filter.poles[n], gain = (1 - pole) * (1 - pole);
    for (int lane = 0; lane < lanes; ++lane) carry[lane] = 0;
    for (int64_t k = 0; k < size; ++k) {
      const T* source = from + k * step;
      T* row = to + k * step;
      CHAINRAX_INDEPENDENT
      for (int lane = 0; lane < lanes; ++lane) {
        row[lane] = carry[lane] = gain * source[lane] + pole * carry[lane];
      }
    }
    // What the first pass would go on to give past the end sums to this.
    for (int lane = 0; lane < lanes; ++lane) carry[lane] *= pole / (1 - pole * pole);
    for (int64_t k = size - 1; k >= 0; --k) {
      T* row = to + k * step;
      for (int lane = 0; lane < lanes; ++lane) {
        row[lane] = carry[lane] = row[lane] + pole * carry[lane];
      }
    }
  }

  for (int64_t k = 0; k < filter.edge; ++k) {
    T* row = to + edge_row(k);
    for (int r = 0; r < filter.rank; r += 2) {
      const T a = filter.write[k * filter.rank + r],
              b = filter.write[k * filter.rank + r + 1];
      for (int lane = 0; lane < lanes; ++lane) {
        row[lane] += a * sums[r][lane] + b * sums[r + 1][lane];
      }
    }
  }
}

// Arrays with too few lanes for a vector are interleaved in `lines.tile`.
template <class T>
void SolveInTile(const Filter<T>& filter, const Lines<T>& lines) {
  const int64_t length = filter.size * lines.step, margin = lines.margin * lines.step;
  const int64_t count = (lines.count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
  const auto copy = [&](int64_t begin, auto strips, auto single) CHAINRAX_LAMBDA {
    const int64_t end = length - begin, whole = end - (end - begin) % kStrip<T>;
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      int64_t starts[kLanes<T>];  // Spare lanes repeat the last array.
      for (int n = 0; n < kLanes<T>; ++n)
        starts[n] = Min(first + n, lines.count - 1) * (length - 2 * margin);
      T* const cells = lines.tile + first;
      for (int64_t k = begin; k < whole; k += kStrip<T>)
        strips(cells + k * count, starts, k);
      for (int64_t k = whole; k < end; ++k) {
        for (int n = 0; n < kLanes<T>; ++n) single(cells[k * count + n], starts[n] + k);
      }
    }
  };
  copy(
      0,
      [&](T* cells, const int64_t* starts, int64_t k) CHAINRAX_LAMBDA {
        const T* from = lines.from + k;
        const auto strips =
            Strips<T>::Gather([&](int n) CHAINRAX_LAMBDA { return from + starts[n]; });
        CHAINRAX_UNROLL
        for (int j = 0; j < kStrip<T>; ++j) Store(cells + j * count, strips.parts[j]);
      },
      [&](T& cell, int64_t index) { cell = lines.from[index]; });
  const int64_t step = lines.step * count;
  for (int64_t first = 0; first < step; first += kMaxLanes) {
    T* const cells = lines.tile + first;
    SolveLanes(filter, cells, cells, step, Min<int64_t>(step - first, kMaxLanes));
  }
  copy(
      margin,
      [&](T* cells, const int64_t* starts, int64_t k) CHAINRAX_LAMBDA {
        T* to = lines.to + k;
        Strips<T> strips;
        CHAINRAX_UNROLL
        for (int j = 0; j < kStrip<T>; ++j) strips.parts[j] = Load(cells + j * count);
        strips.Scatter([&](int n) CHAINRAX_LAMBDA { return to + starts[n]; });
      },
      [&](T& cell, int64_t index) { lines.to[index] = cell; });
}

}  // namespace

namespace chainrax::CHAINRAX_ISA {

template <class T>
void Solve(const Filter<T>& filter, const Lines<T>& lines) {
  if (lines.tile) return SolveInTile(filter, lines);
  SolveLanes(filter, lines.from, lines.to, lines.step, lines.lanes);
}

template void Solve(const Filter<float>&, const Lines<float>&);
template void Solve(const Filter<double>&, const Lines<double>&);

}  // namespace chainrax::CHAINRAX_ISA
