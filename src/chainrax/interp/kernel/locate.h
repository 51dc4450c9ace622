// From coordinates to windows and weights, for a block of points at a time.
#ifndef CHAINRAX_LOCATE_H_
#define CHAINRAX_LOCATE_H_

#include "kernel.h"
#include "simd.h"

namespace {

using namespace chainrax;

// What keeps a point from the vectorised loops.
constexpr int kLost = 1;     // Its value is the fill.
constexpr int kUnusual = 2;  // Its window wraps, or it is extrapolated along a line.

template <class T, int W>
struct alignas(64) Weights {
  T value[W][kBlock];
  T slope[W][kBlock];
  T excess[kBlock];  // How far a line extrapolation goes.
  int start[kBlock];

  CHAINRAX_INLINE T At(int tap, int p, bool differentiated) const {
    return differentiated ? slope[tap][p] : value[tap][p];
  }
};

// Calls `visit` for each flag that is set, at little cost if few are.
template <class Visit>
CHAINRAX_INLINE void ForFlagged(uint8_t* flags, int count, Visit visit) {
  __builtin_memset(flags + count, 0, 8);
  for (int base = 0; base < count; base += 8) {
    uint64_t word;
    __builtin_memcpy(&word, flags + base, 8);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    for (; word; word &= word - 1) visit(base + __builtin_ctzll(word) / 8);
  }
}

template <int Stride, class T>
CHAINRAX_INLINE void ReadColumn(const T* __restrict from, int count,
                                const Axis<T>& axis, T* __restrict to) {
  const T shift = axis.shift, scale = axis.scale, offset = axis.offset;
  for (int p = 0; p < count; ++p) to[p] = (from[p * Stride] + shift) * scale + offset;
}

template <class T>
CHAINRAX_INLINE T Modulo(T value, T period) {
  if (!(value > -period && value < period)) value = __builtin_fmod(value, period);
  return value < 0 ? value + period : value;
}

// Brings a finite point from outside into the domain.
template <class T>
CHAINRAX_INLINE void Fold(const Axis<T>& axis, T& x, T& sign, T& excess, int& state) {
  const T length = axis.upper - axis.lower;
  if (axis.extrapolation == kLine) {
    const T edge = Clamp(x, axis.lower, axis.upper);
    excess = x - edge;
    x = edge;
    state |= kUnusual;
  } else if (axis.extrapolation == kReflect) {
    const T rest = Modulo(x - axis.lower, 2 * length);
    if (rest > length) sign = -sign;
    x = axis.lower + (rest > length ? 2 * length - rest : rest);
  } else {
    const T rest = Modulo(x - axis.lower, length);
    const bool is_end = axis.extrapolation == kWrap && x < axis.lower && rest == 0;
    x = is_end ? axis.upper : axis.lower + rest;
  }
}

// `sign` becomes the derivative of the new `x` by the coordinate.
template <class T>
void Extrapolate(const Axis<T>& axis, int count, T* __restrict x, T* __restrict sign,
                 T* __restrict excess, int* __restrict state) {
  const T lower = axis.lower, upper = axis.upper, scale = axis.scale;
  const T middle = Clamp(T(axis.size / 2), lower, upper);
  if (axis.extrapolation == kFill) {
    for (int p = 0; p < count; ++p) {
      const bool inside = (x[p] >= lower) & (x[p] <= upper);
      state[p] |= inside ? 0 : kLost;
      x[p] = inside ? x[p] : middle;
      sign[p] = scale;
    }
  } else if (axis.extrapolation == kFlat) {
    for (int p = 0; p < count; ++p) {
      state[p] |= x[p] == x[p] ? 0 : kLost;
      sign[p] = ((x[p] >= lower) & (x[p] <= upper)) ? scale : 0;
      x[p] = Clamp(x[p], lower, upper);
    }
  } else {
    uint8_t outside[kBlock + 8];
    const T skipped = axis.extrapolation == kPeriodic ? upper : lower - 1;
    for (int p = 0; p < count; ++p) {
      outside[p] = !((x[p] >= lower) & (x[p] <= upper) & (x[p] != skipped));
      sign[p] = scale;
      excess[p] = 0;
    }
    ForFlagged(outside, count, [&](int p) {
      if (__builtin_isfinite(x[p])) {
        Fold(axis, x[p], sign[p], excess[p], state[p]);
      } else {
        state[p] |= kLost;
        x[p] = middle;
      }
    });
  }
  if (axis.still) {
    const T last = axis.size - 1;
    for (int p = 0; p < count; ++p)
      sign[p] = ((x[p] > 0) & (x[p] < last)) ? sign[p] : 0;
  }
}

template <class T, int W>
CHAINRAX_INLINE T Polynomial(const T* powers, T t) {
  T sum = powers[W - 1];
  CHAINRAX_UNROLL
  for (int k = W - 2; k >= 0; --k) sum = sum * t + powers[k];
  return sum;
}

template <class T, int W>
CHAINRAX_INLINE T Derivative(const T* powers, T t) {
  T sum = (W - 1) * powers[W - 1];
  CHAINRAX_UNROLL
  for (int k = W - 2; k >= 1; --k) sum = sum * t + k * powers[k];
  return sum;
}

// See Pieces in _axis.py.
template <class T>
CHAINRAX_INLINE int PieceOf(const Axis<T>& axis, int anchor) {
  if (anchor < axis.first_inner) return 1 + anchor - axis.low;
  if (anchor <= axis.last_inner) return 0;
  return anchor - axis.low - axis.last_inner + axis.first_inner;
}

template <class T, int W>
__attribute__((noinline)) void Locate(const Axis<T>& axis, const T* coords, int stride,
                                      int count, bool slopes,
                                      Weights<T, W>& __restrict out,
                                      int* __restrict state) {
  alignas(64) T t[kBlock], sign[kBlock];
  alignas(64) int anchors[kBlock];
  if (stride == 2) ReadColumn<2>(coords, count, axis, t);
  if (stride == 3) ReadColumn<3>(coords, count, axis, t);
  if (stride == 4) ReadColumn<4>(coords, count, axis, t);
  Extrapolate(axis, count, t, sign, out.excess, state);

  const T half = axis.rounds ? 0.5 : 0;
  const int low = axis.low, high = axis.high, lead = axis.lead;
  const int last_start = axis.size - W;
  T inner[W][W];
  for (int tap = 0; tap < W; ++tap) {
    for (int k = 0; k < W; ++k) inner[tap][k] = axis.table[0][tap][k];
  }
  // Short loops, since one long chain of dependent operations fills the CPU's queues.
  for (int p = 0; p < count; ++p) anchors[p] = Clamp(Floor(t[p] + half), low, high);
  for (int p = 0; p < count; ++p) {
    out.start[p] = Clamp(anchors[p] - lead, 0, last_start);
    t[p] -= T(anchors[p]);
    CHAINRAX_UNROLL
    for (int tap = 0; tap < W; ++tap)
      out.value[tap][p] = Polynomial<T, W>(inner[tap], t[p]);
  }
  slopes |= axis.extrapolation == kLine;
  if (slopes) {
    for (int p = 0; p < count; ++p) {
      CHAINRAX_UNROLL
      for (int tap = 0; tap < W; ++tap) {
        out.slope[tap][p] = sign[p] * Derivative<T, W>(inner[tap], t[p]);
      }
    }
  }

  const int first = axis.wraps ? lead : axis.first_inner;
  const int last = axis.wraps ? last_start + lead : axis.last_inner;
  if (first <= low && last >= high) return;
  uint8_t outer[kBlock + 8];
  for (int p = 0; p < count; ++p) outer[p] = (anchors[p] < first) | (anchors[p] > last);
  ForFlagged(outer, count, [&](int p) {
    const int anchor = anchors[p];
    if (axis.wraps) {
      out.start[p] = (anchor - lead + axis.size) % axis.size;
      state[p] |= kUnusual;
      return;
    }
    const int piece = PieceOf(axis, anchor);
    CHAINRAX_UNROLL
    for (int tap = 0; tap < W; ++tap) {
      const T* powers = axis.table[piece][tap];
      out.value[tap][p] = Polynomial<T, W>(powers, t[p]);
      if (slopes) out.slope[tap][p] = sign[p] * Derivative<T, W>(powers, t[p]);
    }
  });
}

// A block of located points. A window is kRows rows of W contiguous pixels.
template <class T, int D, int W>
struct Block {
  static constexpr int kRows = D == 2 ? W : W * W;
  Weights<T, W> axes[D];
  alignas(64) int state[kBlock];
  alignas(64) int base[kBlock];    // Where the point's slab begins.
  alignas(64) int offset[kBlock];  // Where its window begins; 0 unless its state is.
  int strides[D];
  int count;

  CHAINRAX_INLINE int RowOffset(int row) const {
    return D == 2 ? row * strides[0] : row / W * strides[0] + row % W * strides[1];
  }
  // The weight of a row, differentiated along axis `by` if that is not the last.
  CHAINRAX_INLINE T RowWeight(int row, int p, int by = D - 1) const {
    if constexpr (D == 2) {
      return axes[0].At(row, p, by == 0);
    } else {
      return axes[0].At(row / W, p, by == 0) * axes[1].At(row % W, p, by == 1);
    }
  }
  CHAINRAX_INLINE T TapWeight(int tap, int p, int by = 0) const {
    return axes[D - 1].At(tap, p, by == D - 1);
  }
};

}  // namespace

#endif
