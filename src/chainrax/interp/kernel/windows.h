// Reading and writing the windows of a block: the value and both gradients.
#ifndef CHAINRAX_WINDOWS_H_
#define CHAINRAX_WINDOWS_H_

#include "locate.h"

namespace {

// The loops over a block come in bursts, which defeat the hardware's prefetcher.
template <class T>
CHAINRAX_INLINE void PrefetchStream(const T* array, int64_t first, int count,
                                    int width) {
  if (!array || width > 4) return;
  const auto start = reinterpret_cast<uintptr_t>(array) + first * width * sizeof(T);
  for (unsigned byte = 0; byte < count * width * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
  }
}

template <class Row, class T, int D, int W>
CHAINRAX_INLINE Row SumRows(const Block<T, D, W>& block, const T* window, int p,
                            int by) {
  Row sum = Row::Load(window) * block.RowWeight(0, p, by);
  CHAINRAX_UNROLL
  for (int row = 1; row < block.kRows; ++row) {
    sum = sum + Row::Load(window + block.RowOffset(row)) * block.RowWeight(row, p, by);
  }
  return sum;
}

template <class Pixel, class T, int D, int W>
CHAINRAX_INLINE Pixel SumTaps(const Block<T, D, W>& block, const T* row, int channels,
                              int p, int by) {
  Pixel sum = Pixel::Load(row) * block.TapWeight(0, p, by);
  CHAINRAX_UNROLL
  for (int tap = 1; tap < W; ++tap) {
    sum = sum + Pixel::Load(row + tap * channels) * block.TapWeight(tap, p, by);
  }
  return sum;
}

// Neighbours overlap in part, and a load that straddles a recent store stalls. So the
// scatter takes every eighth point, unless the channels alone fill whole vectors.
constexpr int kStride = 8;

// The points that a scatter visits, and the rows that it may touch.
struct Visits {
  int points[kBlock];
  int count, first_row, end_row;
  bool is_banded;
};

template <class RowAt, class T, int D, int W>
CHAINRAX_INLINE void AddRows(const Block<T, D, W>& block, const Visits& visits, int p,
                             const RowAt& row_at, T* window) {
  const int start = block.axes[0].start[p];
  const bool is_whole =
      !visits.is_banded || (start >= visits.first_row && start + W <= visits.end_row);
  const auto add = [&](int r) CHAINRAX_LAMBDA {
    T* target = window + block.RowOffset(r);
    (decltype(row_at(r))::Load(target) + row_at(r)).Store(target);
  };
  if (__builtin_expect(is_whole, 1)) {
    CHAINRAX_UNROLL
    for (int r = 0; r < block.kRows; ++r) add(r);
    return;
  }
  for (int r = 0; r < block.kRows; ++r) {
    const int index = start + (D == 2 ? r : r / W);
    if (index >= visits.first_row && index < visits.end_row) add(r);
  }
}

template <class Row, class T, int D, int W>
CHAINRAX_INLINE void AddToRows(const Block<T, D, W>& block, const Visits& visits, int p,
                               const Row& row, T* window) {
  const auto weighted = [&](int r)
                            CHAINRAX_LAMBDA { return row * block.RowWeight(r, p); };
  AddRows(block, visits, p, weighted, window);
}

// Up to four channels: a row of a window is a few vectors. The rows are summed first,
// into a buffer, and the taps in a second loop, which spares all shuffles.
template <class T, int D, int W, int C>
struct FewChannels {
  static constexpr int kLanes = C == 3 ? 4 : C;
  static constexpr int kPitch = W * C == 3 ? 4 : W * C;
  using Row = Run<T, W * C>;
  using Pixel = Run<T, kLanes>;
  using Points = Block<T, D, W>;

  static void Values(const Points& __restrict block, const T* data, int,
                     T* __restrict out) {
    alignas(64) T rows[kBlock * kPitch + 4];
    const int count = block.count;
    for (int p = 0; p < count; ++p) {
      SumRows<Row>(block, data + block.offset[p], p, D - 1).Store(rows + p * kPitch);
    }
    rows[count * kPitch] = 0;
    if constexpr (C == 1) {
      for (int p = 0; p < count; ++p) out[p] = Dot(block, rows, p, 0);
    } else {
      // The spare lane of three channels lands where the next point is written.
      for (int p = 0; p < count - 1; ++p) {
        SumTaps<Pixel>(block, rows + p * kPitch, C, p, 0).Store(out + p * C);
      }
      const int p = count - 1;
      SumTaps<Run<T, C>>(block, rows + p * kPitch, C, p, 0).Store(out + p * C);
    }
  }

  static void Slopes(const Points& __restrict block, const T* data, int,
                     const T* __restrict cotangents, T (*__restrict out)[kBlock]) {
    alignas(64) T rows[D][kBlock * kPitch + 8];
    const int count = block.count;
    for (int p = 0; p < count; ++p) {
      Row sums[D];
      CHAINRAX_UNROLL
      for (int by = 0; by < D; ++by)
        sums[by] = SumRows<Row>(block, data + block.offset[p], p, by);
      CHAINRAX_UNROLL
      for (int by = 0; by < D; ++by) sums[by].Store(rows[by] + p * kPitch);
    }
    CHAINRAX_UNROLL
    for (int by = 0; by < D; ++by) {
      rows[by][count * kPitch] = 0;
      if constexpr (C == 1) {
        for (int p = 0; p < count; ++p)
          out[by][p] = cotangents[p] * Dot(block, rows[by], p, by);
      } else {
        alignas(64) T pixels[kBlock * kLanes];
        for (int p = 0; p < count; ++p) {
          SumTaps<Pixel>(block, rows[by] + p * kPitch, C, p, by)
              .Store(pixels + p * kLanes);
        }
        for (int p = 0; p < count; ++p) {
          T sum = 0;
          CHAINRAX_UNROLL
          for (int c = 0; c < C; ++c)
            sum += cotangents[p * C + c] * pixels[p * kLanes + c];
          out[by][p] = sum;
        }
      }
    }
  }

  static void Scatter(const Points& __restrict block, const Visits& __restrict visits,
                      int, const T* __restrict cotangents, T* __restrict d_data) {
    alignas(64) T rows[kBlock * kPitch + 4];
    const int count = block.count;
    if constexpr (C == 1) {
      for (int p = 0; p < count; ++p) {
        CHAINRAX_UNROLL
        for (int tap = 0; tap < kPitch; ++tap) {
          rows[p * kPitch + tap] =
              tap < W ? cotangents[p] * block.TapWeight(tap, p) : 0;
        }
      }
    } else {
      const auto spread = [&](auto pixel, int p) CHAINRAX_LAMBDA {
        CHAINRAX_UNROLL
        for (int tap = 0; tap < W; ++tap) {
          (pixel * block.TapWeight(tap, p)).Store(rows + p * kPitch + tap * C);
        }
      };
      for (int p = 0; p < count - 1; ++p) spread(Pixel::Load(cotangents + p * C), p);
      spread(Run<T, C>::Load(cotangents + (count - 1) * C), count - 1);
    }
    for (int visit = 0; visit < visits.count; ++visit) {
      const int p = visits.points[visit];
      AddToRows(block, visits, p, Row::Load(rows + p * kPitch),
                d_data + block.offset[p]);
    }
  }

  static CHAINRAX_INLINE T Dot(const Points& block, const T* rows, int p, int by) {
    T sum = 0;
    CHAINRAX_UNROLL
    for (int tap = 0; tap < W; ++tap)
      sum += rows[p * kPitch + tap] * block.TapWeight(tap, p, by);
    return sum;
  }
};

// Degree 1 on one channel: a row is too short for a vector, so rows are only copied,
// and all arithmetic runs across the points.
template <class T, int D>
struct Pairs {
  using Points = Block<T, D, 2>;
  using Row = Run<T, 2>;
  using Rows = T[Points::kRows][2 * kBlock];

  static CHAINRAX_INLINE void Copy(const Points& block, const T* data, Rows& rows) {
    for (int p = 0; p < block.count; ++p) {
      CHAINRAX_UNROLL
      for (int r = 0; r < block.kRows; ++r) {
        Row::Load(data + block.offset[p] + block.RowOffset(r)).Store(rows[r] + 2 * p);
      }
    }
  }

  // The value if `by` is negative, and else the slope along that axis.
  static CHAINRAX_INLINE T Sum(const Points& block, const Rows& rows, int p, int by) {
    T sum = 0;
    CHAINRAX_UNROLL
    for (int r = 0; r < block.kRows; ++r) {
      sum +=
          block.RowWeight(r, p, by) * (rows[r][2 * p] * block.TapWeight(0, p, by) +
                                       rows[r][2 * p + 1] * block.TapWeight(1, p, by));
    }
    return sum;
  }

  static void Values(const Points& __restrict block, const T* data, int,
                     T* __restrict out) {
    alignas(64) Rows rows;
    Copy(block, data, rows);
    for (int p = 0; p < block.count; ++p) out[p] = Sum(block, rows, p, -1);
  }

  static void Slopes(const Points& __restrict block, const T* data, int,
                     const T* __restrict cotangents, T (*__restrict out)[kBlock]) {
    alignas(64) Rows rows;
    Copy(block, data, rows);
    for (int p = 0; p < block.count; ++p) {
      CHAINRAX_UNROLL
      for (int by = 0; by < D; ++by)
        out[by][p] = cotangents[p] * Sum(block, rows, p, by);
    }
  }

  static void Scatter(const Points& __restrict block, const Visits& __restrict visits,
                      int, const T* __restrict cotangents, T* __restrict d_data) {
    alignas(64) Rows rows;
    for (int p = 0; p < block.count; ++p) {
      CHAINRAX_UNROLL
      for (int r = 0; r < block.kRows; ++r) {
        const T product = cotangents[p] * block.RowWeight(r, p);
        const T share = block.state[p] ? 0 : product;
        rows[r][2 * p] = share * block.TapWeight(0, p);
        rows[r][2 * p + 1] = share * block.TapWeight(1, p);
      }
    }
    const auto add = [&](int p, const Visits& limits) CHAINRAX_LAMBDA {
      const auto row = [&](int r)
                           CHAINRAX_LAMBDA { return Row::Load(rows[r] + 2 * p); };
      AddRows(block, limits, p, row, d_data + block.offset[p]);
    };
    if (visits.is_banded) {
      for (int visit = 0; visit < visits.count; ++visit)
        add(visits.points[visit], visits);
      return;
    }
    // Adding the zeros of lost points costs less than listing the others.
    static constexpr Visits kEverywhere = {};
    for (int first = 0; first < kStride; ++first) {
      for (int p = first; p < block.count; p += kStride) add(p, kEverywhere);
    }
  }
};

// More channels: the vectors run along them.
template <class T, int D, int W>
struct ManyChannels {
  using Points = Block<T, D, W>;
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  template <class Visit>
  static CHAINRAX_INLINE void ForChunks(int channels, int c, Visit visit) {
    for (; c + kLanes <= channels; c += kLanes) visit(Run<T, kLanes>(), c);
    if constexpr (kLanes > 4) {
      if (c + 4 <= channels) visit(Run<T, 4>(), c), c += 4;
    }
    for (; c < channels; ++c) visit(Run<T, 1>(), c);
  }

  static void Values(const Points& __restrict block, const T* data, int channels,
                     T* __restrict out) {
    for (int p = 0; p < block.count; ++p) {
      if (block.state[p]) continue;
      ForChunks(channels, 0, [&](auto sum, int c) CHAINRAX_LAMBDA {
        CHAINRAX_UNROLL
        for (int tap = 0; tap < W; ++tap) {
          const T* column = data + block.offset[p] + tap * channels + c;
          sum = sum + SumRows<decltype(sum)>(block, column, p, D - 1) *
                          block.TapWeight(tap, p);
        }
        sum.Store(out + int64_t{p} * channels + c);
      });
    }
  }

  static void Slopes(const Points& __restrict block, const T* data, int channels,
                     const T* __restrict cotangents, T (*__restrict out)[kBlock]) {
    for (int p = 0; p < block.count; ++p) {
      if (block.state[p]) continue;
      Run<T, kLanes> wide[D] = {};
      T narrow[D] = {};
      ForChunks(channels, 0, [&](auto zero, int c) CHAINRAX_LAMBDA {
        using Chunk = decltype(zero);
        Chunk sums[D] = {};
        CHAINRAX_UNROLL
        for (int row = 0; row < block.kRows; ++row) {
          const T* pixels = data + block.offset[p] + block.RowOffset(row) + c;
          const Chunk value = SumTaps<Chunk>(block, pixels, channels, p, 0);
          const Chunk slope = SumTaps<Chunk>(block, pixels, channels, p, D - 1);
          CHAINRAX_UNROLL
          for (int by = 0; by < D; ++by) {
            sums[by] =
                sums[by] + (by == D - 1 ? slope : value) * block.RowWeight(row, p, by);
          }
        }
        const Chunk cotangent = Chunk::Load(cotangents + int64_t{p} * channels + c);
        CHAINRAX_UNROLL
        for (int by = 0; by < D; ++by) {
          if constexpr (Chunk::kHead == kLanes) {
            wide[by] = wide[by] + sums[by] * cotangent;
          } else {
            narrow[by] += (sums[by] * cotangent).Sum();
          }
        }
      });
      CHAINRAX_UNROLL
      for (int by = 0; by < D; ++by) out[by][p] = wide[by].Sum() + narrow[by];
    }
  }

  static void Scatter(const Points& __restrict block, const Visits& __restrict visits,
                      int channels, const T* __restrict cotangents,
                      T* __restrict d_data) {
    for (int visit = 0; visit < visits.count; ++visit) {
      const int p = visits.points[visit];
      ForChunks(channels, 0, [&](auto zero, int c) CHAINRAX_LAMBDA {
        const auto chunk = decltype(zero)::Load(cotangents + int64_t{p} * channels + c);
        CHAINRAX_UNROLL
        for (int tap = 0; tap < W; ++tap) {
          T* column = d_data + block.offset[p] + tap * channels + c;
          AddToRows(block, visits, p, chunk * block.TapWeight(tap, p), column);
        }
      });
    }
  }
};

}  // namespace

#endif
