// Cutting a prefilter into jobs. A recursion cannot be vectorised along its line, so
// each job is given many lines.
#ifndef CHAINRAX_LINES_H_
#define CHAINRAX_LINES_H_

#include <cmath>
#include <vector>

#include "isa.h"
#include "kernel.h"
#include "threads.h"

namespace chainrax {

// The filtering of one axis, in `arrays` arrays of shape (filter.size, step).
template <class T>
class Pass {
 public:
  // Reads what `prefilter` in _backends/native.py writes, and moves `numbers` past it.
  Pass(const double*& numbers, ffi::AnyBuffer buffer) {
    const auto dims = buffer.dimensions();
    const size_t axis = dims.size() - size_t(*numbers++);
    filter_.size = dims[axis];
    filter_.edge = *numbers++;
    filter_.rank = *numbers++;
    filter_.pole_count = *numbers++;
    for (int k = 0; k < filter_.pole_count; ++k) filter_.poles[k] = *numbers++;
    factors_.assign(numbers, numbers + 2 * filter_.edge * filter_.rank);
    numbers += factors_.size();
    filter_.read = factors_.data();
    filter_.write = factors_.data() + factors_.size() / 2;
    for (size_t k = axis + 1; k < dims.size(); ++k) step_ *= dims[k];
    length_ = filter_.size * step_;
    arrays_ = buffer.element_count() / length_;
  }

  // Whether the lines are too few for the vectors, and too long for a tile. If so, it
  // cannot run in place. That holds for one axis at most.
  bool IsLong() const { return step_ < kFewLanes && length_ > kLongestTile; }

  void Run(ffi::ThreadPool& pool, const T* from, T* to) const {
    if (IsLong()) return InSegments(pool, from, to);
    if (step_ >= kFewLanes) return SideBySide(pool, from, to);
    const int64_t count = kTileCount * (length_ <= kShortTile ? 4 : 1);
    ParallelFor(pool, DivideUp(arrays_, count), count * length_, [&](int64_t item) {
      const int64_t first = item * count, start = first * length_;
      InTile(filter_, from + start, to + start, std::min(count, arrays_ - first), 0);
    });
  }

 private:
  static constexpr int64_t kFewLanes = 32, kLongestTile = 1 << 14, kShortTile = 1 << 7;

  void SideBySide(ffi::ThreadPool& pool, const T* from, T* to) const {
    const int64_t groups = DivideUp(step_, kMaxLanes);
    ParallelFor(pool, arrays_ * groups, length_ / groups, [&](int64_t item) {
      const int64_t first = item % groups * kMaxLanes;
      const int64_t start = item / groups * length_ + first;
      const int64_t lanes = std::min<int64_t>(kMaxLanes, step_ - first);
      const Lines<T> lines = {from + start, to + start, step_, lanes, 1, nullptr, 0};
      CHAINRAX_BEST(Solve(filter_, lines));
    });
  }

  void InTile(const Filter<T>& filter, const T* from, T* to, int64_t count,
              int64_t margin) const {
    struct alignas(64) Cells {
      T cells[kTileCount];
    };
    const std::unique_ptr<Cells[]> tile(
        new Cells[DivideUp(count, kTileCount) * filter.size * step_]);
    const Lines<T> lines = {from, to, step_, step_, count, tile[0].cells, margin};
    CHAINRAX_BEST(Solve(filter, lines));
  }

  // A sample's effect falls below the rounding error within `margin` rows. So segments
  // that overlap by so much serve as separate lines, and only the ends see the
  // boundary.
  void InSegments(ffi::ThreadPool& pool, const T* from, T* to) const {
    const int64_t margin = filter_.edge / 2;
    // Odd, since lanes that are a power of two apart would compete for the cache.
    const int64_t rows = std::max(12 * margin / step_, 4 * margin) | 1;
    const int64_t segments = (filter_.size - 2 * margin) / rows;
    const int64_t count = kTileCount * (step_ == 1 ? 2 : 1);
    const int64_t tiles = DivideUp(segments, count), pitch = rows * step_;
    Filter<T> inner = filter_;
    inner.size = rows + 2 * margin, inner.edge = inner.rank = 0;

    std::vector<std::atomic<uint32_t>> spoilt(arrays_);  // A bit for each lane.
    ParallelFor(pool, arrays_ * tiles, count * pitch, [&](int64_t item) {
      const int64_t array = item / tiles, first = item % tiles * count;
      const int64_t start = array * length_ + first * pitch;
      const int64_t own = std::min(count, segments - first);
      InTile(inner, from + start, to + start, own, margin);
      for (int64_t n = 0; n < own; ++n) {
        if (const uint32_t lanes = NotFinite(to + start + n * pitch + margin * step_)) {
          spoilt[array] |= lanes;
        }
      }
    });
    const int64_t tail = filter_.size - segments * rows;
    ParallelFor(pool, arrays_, tail * step_ * kTileCount, [&](int64_t array) {
      T* const line = to + array * length_;
      Ends(from + array * length_, line, margin, tail);
      // As on a short axis, a number that is not finite spoils its whole line.
      const uint32_t lanes = spoilt[array] | NotFinite(line);
      for (int64_t lane = 0; lane < step_; ++lane) {
        for (int64_t k = lane; lanes >> lane & 1 && k < length_; k += step_)
          line[k] = NAN;
      }
    });
  }

  // Filters the first `2 * margin` rows and the last `tail` as one short line, which
  // suits a periodic boundary too, and keeps all but the margins where they meet.
  void Ends(const T* from, T* to, int64_t margin, int64_t tail) const {
    std::vector<T> joined(from, from + 2 * margin * step_);
    joined.insert(joined.end(), from + length_ - tail * step_, from + length_);
    Filter<T> filter = filter_;
    filter.size = 2 * margin + tail;
    const Lines<T> lines = {joined.data(), joined.data(), step_, step_, 1, nullptr, 0};
    CHAINRAX_BEST(Solve(filter, lines));
    std::copy_n(joined.begin(), margin * step_, to);
    std::copy_backward(joined.begin() + 3 * margin * step_, joined.end(), to + length_);
  }

  // A bit for each lane of a row that is not finite.
  uint32_t NotFinite(const T* row) const {
    uint32_t lanes = 0;
    for (int lane = 0; lane < step_; ++lane)
      lanes |= uint32_t{!std::isfinite(row[lane])} << lane;
    return lanes;
  }

  Filter<T> filter_;
  std::vector<T> factors_;
  int64_t step_ = 1, length_, arrays_;
};

template <class T>
void Prefilter(ffi::ThreadPool& pool, ffi::Span<const double> numbers,
               ffi::AnyBuffer data, T* to) {
  // The axes commute, and only the first pass does not run in place.
  const T* from = data.typed_data<T>();
  for (const bool is_long : {true, false}) {
    for (const double* next = numbers.begin(); next != numbers.end();) {
      const Pass<T> pass(next, data);
      if (pass.IsLong() != is_long) continue;
      pass.Run(pool, from, to);
      from = to;
    }
  }
}

}  // namespace chainrax

#endif
