// Any number of channels: the vectors run along them.
#ifndef CHAINRAX_MANY_CHANNELS_H_
#define CHAINRAX_MANY_CHANNELS_H_

#include "block.h"

namespace {

// Calls `visit(zeros, first)` for runs of channels, of N and then ever fewer.
template <class T, int N = 2 * kLanes<T>, class Visit>
CHAINRAX_INLINE void ForRuns(int channels, Visit visit, int first = 0) {
  if constexpr (N == 2 * kLanes<T>) {
    for (; first + N <= channels; first += N) visit(Run<T, N>(), first);
  } else if (channels & N) {
    visit(Run<T, N>(), first);
    first += N;
  }
  if constexpr (N > 1) {
    if (first < channels) ForRuns<T, N / 2>(channels, visit, first);
  }
}

// One term's value at point p, in the run of channels that starts at `corner`.
template <class Pixel, int W, class T>
CHAINRAX_INLINE Pixel SumWindow(const Window& window, const Block<T>& block,
                                const Term& term, int p, const T* corner) {
  const Column<T>* by_plane = block.Weights(term, kPlane);
  const Column<T>* by_row = block.Weights(term, kRow);
  const Column<T>* by_tap = block.Weights(term, kTap);
  Pixel sum = {};
  for (int z = 0; z < window.planes; ++z) {
    const T* row = corner + z * window.plane_stride;
    for (int y = 0; y < window.rows; ++y, row += window.row_stride) {
      Pixel line = Pixel::At(row) * by_tap[0][p];
      CHAINRAX_UNROLL
      for (int x = 1; x < W; ++x) {
        line = line + Pixel::At(row + int64_t{x} * window.channels) * by_tap[x][p];
      }
      sum = sum + line * (by_plane[z][p] * by_row[y][p]);
    }
  }
  return sum;
}

// Writes the points' values, or `adds` to them.
template <int W, class T>
CHAINRAX_OUTLINE void GatherMany(const Plan<T>& plan, const Block<T>& __restrict block,
                                 const T* __restrict data, const Column<T>* weights,
                                 const T* __restrict fill, bool adds,
                                 T* __restrict out) {
  const Window window(plan);
  const Terms list = plan.summed;
  for (int p = 0; p < block.count; ++p, out += window.channels) {
    ForRuns<T>(window.channels, [&](auto sum, int c) CHAINRAX_LAMBDA {
      using Pixel = decltype(sum);
      if (block.state[p] & kSkipped)
        return (fill ? Pixel::At(fill + c) : sum).Write(out + c);
      if (adds) sum = Pixel::At(out + c);
      for (int j = 0; j < list.count; ++j) {
        const T weight = weights ? weights[j][p] : 1;
        if (weight == 0) continue;
        const T* corner = data + block.offset[p] + c;
        sum =
            sum + SumWindow<Pixel, W>(window, block, list.terms[j], p, corner) * weight;
      }
      sum.Write(out + c);
    });
  }
}

template <int W, class T>
CHAINRAX_OUTLINE void ProbeMany(const Plan<T>& plan, const Block<T>& __restrict block,
                                const T* __restrict data, const T* __restrict values,
                                Column<T>* __restrict slopes) {
  const Window window(plan);
  const Terms list = plan.probed;
  for (int p = 0; p < block.count; ++p, values += window.channels) {
    for (int j = 0; j < list.count; ++j) {
      T slope = 0;
      if (!(block.state[p] & kSkipped) && !list.terms[j].vanishes) {
        ForRuns<T>(window.channels, [&](auto zeros, int c) CHAINRAX_LAMBDA {
          using Pixel = decltype(zeros);
          const T* corner = data + block.offset[p] + c;
          const Pixel value =
              SumWindow<Pixel, W>(window, block, list.terms[j], p, corner);
          slope += (value * Pixel::At(values + c)).Sum();
        });
      }
      slopes[j][p] = slope;
    }
  }
}

// Scatters one term of the points in `visits`.
template <int W, class T>
CHAINRAX_OUTLINE void ScatterMany(const Window window, const Block<T>& __restrict block,
                                  const Term& term, const T* __restrict values,
                                  const T* __restrict weights, const uint8_t* visits,
                                  int count, const Band band, T* __restrict sums) {
  const Column<T>* by_plane = block.Weights(term, kPlane);
  const Column<T>* by_row = block.Weights(term, kRow);
  const Column<T>* by_tap = block.Weights(term, kTap);
  for (int visit = 0; visit < count; ++visit) {
    const int64_t p = visits[visit];
    const Part part = band.Of(window, block.places[band.axis].start[p]);
    ForRuns<T>(window.channels, [&](auto zeros, int c) CHAINRAX_LAMBDA {
      using Pixel = decltype(zeros);
      const Pixel value = Pixel::At(values + p * window.channels + c);
      __builtin_prefetch(sums + window.ahead + block.offset[p] + c);
      Pixel shares[W];
      CHAINRAX_UNROLL
      for (int x = 0; x < W; ++x) {
        shares[x] = (weights ? value * weights[p] : value) * by_tap[x][p];
      }
      for (int z = part.first_plane; z < part.end_plane; ++z) {
        T* const plane = sums + block.offset[p] + z * window.plane_stride + c;
        for (int y = part.first_row; y < part.end_row; ++y) {
          const T weight = by_plane[z][p] * by_row[y][p];
          CHAINRAX_UNROLL
          for (int x = 0; x < W; ++x) {
            T* const target =
                plane + y * window.row_stride + int64_t{x} * window.channels;
            (Pixel::At(target) + shares[x] * weight).Write(target);
          }
        }
      }
    });
  }
}

}  // namespace

#endif
