// A block of points, with all that is known of them stored across the points.
#ifndef CHAINRAX_BLOCK_H_
#define CHAINRAX_BLOCK_H_

#include "kernel.h"
#include "simd.h"

namespace chainrax::CHAINRAX_ISA {

constexpr int kFewChannels = 4;

template <class T>
using Column = T[kBlock];

// The bits of a point's state.
constexpr int kFilled = 1;  // It reads and writes nothing, and its value is the fill.
constexpr int kAlone = 2;   // It is left to one_point.h.
constexpr int kNan = 4;     // It is filled, but with NaN.
constexpr int kSkipped = kFilled | kAlone;

// Where the points lie along one axis.
template <class T>
struct Places {
  Column<T> t;     // The distance from the anchor.
  Column<T> sign;  // The derivative of t by the coordinate.
  Column<int> anchor, piece, start;
};

template <class T>
using WeightsByOrder = Column<T>[kMaxWidth][kMaxWidth];  // [order][tap]

// What a block knows of a further axis. Few plans have any, so it is kept apart.
template <class T>
struct alignas(64) Further {
  Places<T> places;
  WeightsByOrder<T> weights;
};

template <class T>
struct alignas(64) Block {
  Column<int> state;
  Column<int> offset;  // Of the window's first element.
  Places<T> places[kAxes];
  WeightsByOrder<T> weights[kAxes - kPlane];
  Further<T>* further;
  int count;
  int padded;  // The count, rounded up to whole vectors.
  int states;  // Every bit that some point's state has.

  CHAINRAX_INLINE Places<T>& PlacesAlong(int k) {
    return k < kAxes ? places[k] : further[k - kAxes].places;
  }
  CHAINRAX_INLINE const Places<T>& PlacesAlong(int k) const {
    return k < kAxes ? places[k] : further[k - kAxes].places;
  }
  CHAINRAX_INLINE WeightsByOrder<T>& WeightsAlong(int k) {
    return k < kAxes ? weights[k - kPlane] : further[k - kAxes].weights;
  }
  CHAINRAX_INLINE const Column<T>* Weights(const Term& term, AxisName axis) const {
    return weights[axis - kPlane][term.order[axis]];
  }
  CHAINRAX_INLINE Mask<T> IsFilled(int p) const {
    return Convert<Mask<T>>(Load<int, kLanes<T>>(state + p) & kFilled) != 0;
  }
};

// The lengths and strides of a window, as a local copy that no store can alias.
struct Window {
  int planes, rows, taps, channels;
  int64_t plane_stride, row_stride, ahead;

  template <class T>
  explicit Window(const Plan<T>& plan)
      : planes(plan.axes[kPlane].span),
        rows(plan.axes[kRow].span),
        taps(plan.axes[kTap].span),
        channels(plan.channels),
        plane_stride(plan.axes[kPlane].stride),
        row_stride(plan.axes[kRow].stride),
        ahead(plan.ahead) {}
};

// The planes and rows of a window that lie in a band.
struct Part {
  int first_plane, end_plane, first_row, end_row;
};

// The part of the image that a scatter may write. A signal's windows are not divided.
struct Band {
  AxisName axis;
  int begin, end;

  CHAINRAX_INLINE Part Of(const Window& window, int start) const {
    if (axis == kTap) return {0, 1, 0, 1};
    const int span = axis == kPlane ? window.planes : window.rows;
    const int first = Max(begin - start, 0), last = Min(end - start, span);
    return axis == kPlane ? Part{first, last, 0, window.rows} : Part{0, 1, first, last};
  }
};

}  // namespace chainrax::CHAINRAX_ISA

namespace {

using namespace chainrax;
using namespace chainrax::CHAINRAX_ISA;

// Neighbours' rows overlap in part, and a load that straddles a recent store stalls.
// So a scatter of rows takes every eighth point in turn.
constexpr int kStride = 8;

// Calls `body` with `width`, as a constant if it is small enough to vectorise.
template <class Body>
CHAINRAX_INLINE void WithWidth(int width, Body body) {
  width <= 4 ? WithConstant<4>(width, body) : body(width);
}

// From `count` rows of `width` numbers to columns, which are padded with zeros.
template <class T>
CHAINRAX_OUTLINE void Unpack(const T* __restrict rows, int width, int count, int padded,
                             Column<T>* __restrict columns) {
  WithWidth(width, [&](auto width) CHAINRAX_LAMBDA {
    int64_t p = 0;
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float> && !std::is_same_v<decltype(width), int>) {
      for (Vector<T> parts[width]; p + kLanes<T> <= count; p += kLanes<T>) {
        ReadRows<width>(rows + p * width, parts);
        for (int k = 0; k < width; ++k) Store(columns[k] + p, parts[k]);
      }
    }
#endif
    for (; p < count; ++p) {
      for (int k = 0; k < width; ++k) columns[k][p] = rows[p * width + k];
    }
  });
  for (int k = 0; k < width && count < padded; ++k) {
    for (int p = count; p < padded; ++p) columns[k][p] = 0;
  }
}

template <class T>
CHAINRAX_OUTLINE void Pack(const Column<T>* __restrict columns, int width, int count,
                           T* __restrict rows) {
  WithWidth(width, [&](auto width) CHAINRAX_LAMBDA {
    int64_t p = 0;
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float> && !std::is_same_v<decltype(width), int>) {
      for (Vector<T> parts[width]; p + kLanes<T> <= count; p += kLanes<T>) {
        for (int k = 0; k < width; ++k) parts[k] = Load(columns[k] + p);
        WriteRows<width>(parts, rows + p * width);
      }
    }
#endif
    for (; p < count; ++p) {
      for (int k = 0; k < width; ++k) rows[p * width + k] = columns[k][p];
    }
  });
}

}  // namespace

#endif
