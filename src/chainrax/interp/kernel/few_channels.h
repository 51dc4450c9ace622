// Up to four channels. Each row of a window is read in strips, which are transposed so
// that all arithmetic runs across the points, and one reading serves every derivative.
#ifndef CHAINRAX_FEW_CHANNELS_H_
#define CHAINRAX_FEW_CHANNELS_H_

#include "block.h"

namespace {

constexpr int kLongestRow = kMaxWidth * kFewChannels;
constexpr int kMostSums = 3;  // Of the rows, at once: more would not fit the registers.

// The elements that the strips of a row cover.
template <class T>
constexpr int InStrips(int length) {
  return (length + kStrip<T> - 1) / kStrip<T> * kStrip<T>;
}

// Sums each window over its planes and rows, with the weights of N terms.
template <int N, bool IsVolume, class T>
CHAINRAX_OUTLINE void SumRows(const Window window, const Block<T>& __restrict block,
                              const Term* const* terms, const T* __restrict data,
                              Column<T> (*__restrict out)[kLongestRow]) {
  const Column<T>*by_plane[N], *by_row[N];
  for (int n = 0; n < N; ++n) {
    by_plane[n] = block.Weights(*terms[n], kPlane);
    by_row[n] = block.Weights(*terms[n], kRow);
  }
  for (int p = 0; p < block.padded; p += kLanes<T>) {
    const int* offsets = block.offset + p;
    for (int first = 0; first < window.taps * window.channels; first += kStrip<T>) {
      Strips<T> sums[N] = {};
      for (int z = 0; z < (IsVolume ? window.planes : 1); ++z) {
        const T* row = data + first + z * window.plane_stride;
        for (int y = 0; y < window.rows; ++y, row += window.row_stride) {
          const auto strips = Strips<T>::Gather(
              [&](int k) CHAINRAX_LAMBDA { return row + offsets[k]; });
          CHAINRAX_UNROLL
          for (int n = 0; n < N; ++n) {
            Vector<T> weight = Load(by_row[n][y] + p);
            if (IsVolume) weight *= Load(by_plane[n][z] + p);
            CHAINRAX_UNROLL
            for (int k = 0; k < kStrip<T>; ++k) {
              sums[n].parts[k] += strips.parts[k] * weight;
            }
          }
        }
      }
      CHAINRAX_UNROLL
      for (int n = 0; n < N; ++n) {
        CHAINRAX_UNROLL
        for (int k = 0; k < kStrip<T>; ++k)
          Store(out[n][first + k] + p, sums[n].parts[k]);
      }
    }
  }
}

// Calls `use(j, c, p, value)` with term j's value in channel c at a vector of points.
template <class T, class Use>
CHAINRAX_INLINE void ForTerms(const Plan<T>& plan, const Block<T>& block, Terms list,
                              const T* data, Use use) {
  const Window window(plan);
  const int padded = block.padded;
  alignas(64) Column<T> rows[kMostSums][kLongestRow];
  for (int first = 0, end = 0; first < list.count; first = end) {
    // Terms that differ only along the last axis share their sum of the rows.
    const Term* distinct[kMostSums];
    int count = 0;
    const auto find = [&](const Term& term) CHAINRAX_LAMBDA {
      int n = 0;
      while (n < count && (distinct[n]->order[kPlane] != term.order[kPlane] ||
                           distinct[n]->order[kRow] != term.order[kRow])) {
        ++n;
      }
      return n;
    };
    for (; end < list.count; ++end) {
      if (list.terms[end].vanishes || find(list.terms[end]) < count) continue;
      if (count == kMostSums) break;
      distinct[count++] = list.terms + end;
    }
    if (!count) return;
    WithConstant<kMostSums>(count, [&](auto n) CHAINRAX_LAMBDA {
      (plan.band_axis == kPlane
           ? SumRows<n, true, T>
           : SumRows<n, false, T>)(window, block, distinct, data, rows);
    });

    for (int j = first; j < end; ++j) {
      if (list.terms[j].vanishes) continue;
      const Column<T>* row = rows[find(list.terms[j])];
      const Column<T>* by_tap = block.Weights(list.terms[j], kTap);
      WithConstant<kMaxWidth>(window.taps, [&](auto taps) CHAINRAX_LAMBDA {
        for (int c = 0; c < window.channels; ++c) {
          for (int p = 0; p < padded; p += kLanes<T>) {
            Vector<T> value = Load(row[c] + p) * Load(by_tap[0] + p);
            CHAINRAX_UNROLL
            for (int x = 1; x < taps.value; ++x) {
              value += Load(row[x * window.channels + c] + p) * Load(by_tap[x] + p);
            }
            use(j, c, p, value);
          }
        }
      });
    }
  }
}

// Writes a column for each channel, or `adds` to it.
template <class T>
CHAINRAX_OUTLINE void GatherFew(const Plan<T>& plan, const Block<T>& block,
                                const T* data, const Column<T>* weights, bool adds,
                                Column<T>* __restrict sums) {
  ForTerms(plan, block, plan.summed, data,
           [&](int j, int c, int p, Vector<T> value) CHAINRAX_LAMBDA {
             if (weights) {
               const Vector<T> weight = Load(weights[j] + p);
               value = weight == 0 ? Vector<T>{} : value * weight;
             }
             Store(sums[c] + p, j | adds ? Load(sums[c] + p) + value : value);
           });
}

template <class T>
void PackWithFill(const Block<T>& block, Column<T>* sums, int channels, const T* fill,
                  T* out) {
  for (int c = 0; c < channels && block.states & kFilled; ++c) {
    const auto filler = Broadcast<Vector<T>>(fill ? fill[c] : 0);
    for (int p = 0; p < block.padded; p += kLanes<T>) {
      Store(sums[c] + p, block.IsFilled(p) ? filler : Load(sums[c] + p));
    }
  }
  Pack(sums, channels, block.count, out);
}

template <class T>
CHAINRAX_OUTLINE void ProbeFew(const Plan<T>& plan, const Block<T>& block,
                               const T* data, const Column<T>* values,
                               Column<T>* slopes) {
  ForTerms(plan, block, plan.probed, data,
           [&](int j, int c, int p, Vector<T> value) CHAINRAX_LAMBDA {
             value *= Load(values[c] + p);
             if (c) value += Load(slopes[j] + p);
             Store(slopes[j] + p, block.IsFilled(p) ? Vector<T>{} : value);
           });
}

// Scatters one term of the points in `visits`, for rows of W taps. Without `visits`
// all windows are cubes within the band, and what is left out adds zeros.
template <int W, int C, bool IsVolume, class T>
CHAINRAX_OUTLINE void ScatterFew(const Window window, const Block<T>& __restrict block,
                                 const Term& term, const Column<T>* __restrict values,
                                 const T* __restrict weights, const uint8_t* visits,
                                 int count, const Band band, T* __restrict sums) {
  constexpr int kPitch = InStrips<T>(W * C);
  const Column<T>* by_tap = block.Weights(term, kTap);
  alignas(64) T rows[kBlock][kPitch];
  for (int p = 0; p < block.padded; p += kLanes<T>) {
    Vector<T> shares[C];
    CHAINRAX_UNROLL
    for (int c = 0; c < C; ++c) {
      shares[c] = block.IsFilled(p) ? Vector<T>{} : Load(values[c] + p);
      if (!weights) continue;
      const Vector<T> weight = Load(weights + p);
      shares[c] = weight == 0 ? Vector<T>{} : shares[c] * weight;
    }
    __builtin_prefetch(sums + window.ahead + block.offset[p]);
    if (C > 1)
      __builtin_prefetch(sums + window.ahead + block.offset[p + kLanes<T> / 2]);
    CHAINRAX_UNROLL
    for (int first = 0; first < kPitch; first += kStrip<T>) {
      Strips<T> strips = {};
      CHAINRAX_UNROLL
      for (int k = first; k < first + kStrip<T>; ++k) {
        if (k < W * C)
          strips.parts[k - first] = shares[k % C] * Load(by_tap[k / C] + p);
      }
      strips.Scatter([&](int k) CHAINRAX_LAMBDA { return rows[p + k] + first; });
    }
  }

  const Column<T>*by_plane = block.Weights(term, kPlane),
        *by_row = block.Weights(term, kRow);
  // Adds point p's row to `plane`, with the weight of row y.
  const auto add_row = [&](auto row, int64_t p, int y, T* plane) CHAINRAX_LAMBDA {
    T* const target = plane + y * window.row_stride;
    (decltype(row)::At(target) + row * by_row[y][p]).Write(target);
  };
  const auto add_square = [&](auto row, int64_t p, int z) CHAINRAX_LAMBDA {
    T* const plane = sums + block.offset[p] + z * window.plane_stride;
    const auto share = IsVolume ? row * by_plane[z][p] : row;
    CHAINRAX_UNROLL
    for (int y = 0; y < W; ++y) add_row(share, p, y, plane);
  };
  const auto add_all = [&](auto zeros) CHAINRAX_LAMBDA {
    CHAINRAX_ROLLED
    for (int first = 0; first < kStride; ++first) {
      for (int64_t p = first; p < count; p += kStride) {
        const auto row = decltype(zeros)::At(rows[p]);
        if constexpr (IsVolume && W > 4) {
          CHAINRAX_ROLLED
          for (int z = 0; z < W; ++z) add_square(row, p, z);
        } else {
          for (int z = 0; z < (IsVolume ? W : 1); ++z) add_square(row, p, z);
        }
      }
    }
  };
  const int* starts = block.places[band.axis].start;
  const Run<T, W * C> exact = {};
  if (!visits) {
    if constexpr (W * C > 2 && W * C < kPitch && kPitch <= kLanes<T>) {
      // A row with its padding is one store in place of two, if the band has room.
      int last = 0;
      for (int p = 0; p < block.padded; ++p) last = Max(last, starts[p]);
      if (last + W < band.end) return add_all(Run<T, kPitch>());
    }
    return add_all(exact);
  }
  for (int visit = 0; visit < count; ++visit) {
    const int64_t p = visits[visit];
    const Part part = band.Of(window, starts[p]);
    const auto row = decltype(exact)::At(rows[p]);
    CHAINRAX_ROLLED
    for (int z = IsVolume ? part.first_plane : 0; z < (IsVolume ? part.end_plane : 1);
         ++z) {
      if (part.end_row - part.first_row == W) {
        add_square(row, p, z);
        continue;
      }
      T* const plane = sums + block.offset[p] + z * window.plane_stride;
      const auto share = IsVolume ? row * by_plane[z][p] : row;
      CHAINRAX_ROLLED
      for (int y = part.first_row; y < part.end_row; ++y) add_row(share, p, y, plane);
    }
  }
}

}  // namespace

#endif
