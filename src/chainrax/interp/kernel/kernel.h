// What the FFI handlers and the vectorised code share. The latter is compiled once for
// each instruction set, so this holds plain data only: an inline function would be
// merged across those builds by the linker.
#ifndef CHAINRAX_KERNEL_H_
#define CHAINRAX_KERNEL_H_

#include <cstdint>

namespace chainrax {

constexpr int kBlock = 128;  // Points whose weights fit the first-level cache.
constexpr int kMaxWidth = 6;
constexpr int kMaxPieces = 16;
constexpr int kMaxGhosts = 16;
constexpr int kMaxSources = 4;
constexpr int kMaxPoles = 2;
constexpr int kMaxRank = 2 * kMaxPoles;

// A window is planes of rows of taps, in one slice of the data. An axis that the data
// lacks has one sample and no coordinate. Further axes are numbered from kAxes on, and
// lie between the planes and the rows. Each place along them is a sheet of the window.
enum AxisName { kSlice, kPlane, kRow, kTap, kAxes };
constexpr int kMaxAxes = 17;

enum Extrapolation { kFill, kFlat, kPeriodic, kReflect, kWrap };
enum NotFinite { kTakesFill, kGivesNan, kReadsLower, kReadsUpper };

// A coefficient beyond an end, as a sum of stored ones.
template <class T>
struct Ghost {
  int count, sources[kMaxSources];
  T factors[kMaxSources];
};

// See Axis and Ruler in _core/plan.py, and Pieces in _backends/pieces.py.
template <class T>
struct Axis {
  int column;  // Of the coordinates; negative if there is none.
  int size, width, lead, low, high, first_inner, last_inner, extrapolation, not_finite;
  int origin, pieces, span, stride;
  bool rounds_to_even, level_ends, last_from_left, wraps, is_convex;
  double lower, upper, length, shift, scale, offset;
  unsigned orders;              // A bit for each derivative that some term needs.
  Ghost<T> ghosts[kMaxGhosts];  // Those before the start, then those after the end.
  alignas(64) T table[kMaxWidth][kMaxWidth][kMaxWidth][kMaxPieces];
  // That is [order][tap][power][piece]. Piece -1 is the last.
};

// A partial derivative of the spline.
struct Term {
  int order[kMaxAxes];
  bool vanishes;
};

struct Terms {
  const Term* terms;
  int count;
};

template <class T>
struct Plan {
  int channels, columns, elements;  // The last counts one image's.
  AxisName band_axis;               // Threads divide an image along it.
  Terms summed;                     // What is gathered or scattered, with weights.
  Terms probed;                     // What `slopes` holds.
  bool has_weights;                 // If not, they are ones.
  int axis_count, sheets;
  const Axis<T>* axes;
  // From a window to some rows below it, where a warp that is roughly upright reads
  // next. Its slanting path defeats the CPU's own prefetching.
  int64_t ahead;
};

// One image, and a run of its points. See gather and scatter in _core/primitives.py.
// What is not given or not wanted is null.
template <class T, class Coordinate>
struct Job {
  int64_t points;
  const Coordinate* coords;
  const T *data, *weights, *fill, *values;
  T *gathered, *sums, *slopes;
  int band_begin, band_end;  // The part of `sums` that this job owns.
};

// See Filter in _core/filters.py.
template <class T>
struct Filter {
  int64_t size, edge;
  int pole_count, rank;
  T poles[kMaxPoles];
  const T* read;   // [edge][rank]
  const T* write;  // [edge][rank]
};

// What is filtered at once: `lanes` columns of an array of shape (filter.size, step),
// or, if there is a tile, `count` whole such arrays.
template <class T>
struct Lines {
  const T* from;
  T* to;
  int64_t step, lanes, count;
  T* tile;  // Has room for `count` arrays, rounded up to a multiple of kTileCount.
  // The rows at each end of an array that are only read. Neighbours overlap by twice
  // as many, so that what they write is seamless.
  int64_t margin;
};
constexpr int kMaxLanes = 256;
constexpr int kTileCount = 16;

#define CHAINRAX_DECLARE(isa)                             \
  namespace isa {                                         \
  template <class T, class Coordinate>                    \
  void Sample(const Plan<T>&, const Job<T, Coordinate>&); \
  template <class T>                                      \
  void Solve(const Filter<T>&, const Lines<T>&);          \
  }
CHAINRAX_DECLARE(baseline)
CHAINRAX_DECLARE(avx2)

}  // namespace chainrax

#endif
