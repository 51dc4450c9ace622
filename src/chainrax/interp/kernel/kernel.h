// What the FFI handlers and the vectorised code share. The latter is compiled once for
// each instruction set, so this holds plain data only: an inline function would be
// merged across those builds by the linker.
#ifndef CHAINRAX_KERNEL_H_
#define CHAINRAX_KERNEL_H_

#include <cstdint>

namespace chainrax {

constexpr int kBlock = 128;  // Points whose weights fit the first-level cache.
constexpr int kMaxAxes = 3;
constexpr int kMaxWidth = 4;
constexpr int kMaxPieces = 16;
constexpr int kMaxRank = 4;

enum Extrapolation { kFill, kFlat, kLine, kPeriodic, kReflect, kWrap };

// See Axis and Pieces in _axis.py.
template <class T>
struct Axis {
  int size, lead, low, high, first_inner, last_inner, extrapolation;
  bool rounds, wraps, still;
  T lower, upper, shift, scale, offset;
  T table[kMaxPieces][kMaxWidth][kMaxWidth];  // [piece][tap][power]
};

template <class T>
struct Plan {
  int rank, width, channels;
  int slabs;    // If not 0, a leading coordinate picks one of this many arrays.
  int reverse;  // Whether the coordinates come in the opposite order to the axes.
  Axis<T> axes[kMaxAxes];
};

// One image, and a run of its points. Null pointers mark results that are not wanted.
template <class T>
struct Job {
  const T* data;
  const T* coords;
  int64_t points;
  T fill;
  T* values;
  const T* cotangents;
  T* d_coords;
  T* d_data;
  int first_row, end_row;  // The part of d_data's first axis that this job owns.
};

// See Filter in _prefilter.py.
template <class T>
struct Filter {
  int64_t size, edge;
  int rank;
  T pole, gain;
  const T* read;   // [edge][rank]
  const T* write;  // [edge][rank]
};

// Lines that are filtered side by side, in place.
template <class T>
struct Lines {
  T* data;
  int64_t step, lane_step;
  int lanes;
};
constexpr int kMaxLanes = 256;

#define CHAINRAX_DECLARE(isa)                              \
  namespace isa {                                          \
  void Sample(const Plan<float>&, const Job<float>&);      \
  void Sample(const Plan<double>&, const Job<double>&);    \
  void Solve(const Filter<float>&, const Lines<float>&);   \
  void Solve(const Filter<double>&, const Lines<double>&); \
  }
CHAINRAX_DECLARE(baseline)
CHAINRAX_DECLARE(avx2)

}  // namespace chainrax

#endif
