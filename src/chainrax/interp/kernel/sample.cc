// The sampler's loop over blocks of points. CHAINRAX_ISA names the build.
#include "windows.h"

#ifdef __AVX2__
#include "bilinear.h"
#endif

namespace {

// A point whose window wraps, or that lies on a line extrapolation: one tap at a time.
template <class T, int D, int W>
__attribute__((noinline)) void Unusual(const Plan<T>& plan, const Job<T>& job,
                                       const Block<T, D, W>& block, int p,
                                       int64_t point, T (*slopes)[kBlock]) {
  const int channels = plan.channels;
  T* values = job.values ? job.values + point * channels : nullptr;
  for (int c = 0; values && c < channels; ++c) values[c] = 0;
  T excess[D], sums[D] = {};
  for (int k = 0; k < D; ++k) {
    const bool is_line = plan.axes[k].extrapolation == kLine;
    excess[k] = is_line && block.axes[k].excess[p] != 0
                    ? block.axes[k].excess[p] / plan.axes[k].scale
                    : 0;
  }
  for (int flat = 0; flat < block.kRows * W; ++flat) {
    int taps[D], index[D], offset = block.base[p];
    for (int k = D - 1, rest = flat; k >= 0; --k, rest /= W) {
      taps[k] = rest % W;
      index[k] = block.axes[k].start[p] + taps[k];
      if (index[k] >= plan.axes[k].size) index[k] -= plan.axes[k].size;
      offset += index[k] * block.strides[k];
    }
    const auto product = [&](int a, int b) CHAINRAX_LAMBDA {
      T result = 1;
      for (int k = 0; k < D; ++k)
        result *= block.axes[k].At(taps[k], p, k == a || k == b);
      return result;
    };
    const auto extended = [&](int by) CHAINRAX_LAMBDA {
      T result = product(by, -1);
      for (int k = 0; k < D && (by < 0 || excess[by] == 0); ++k) {
        if (excess[k] != 0) result += excess[k] * product(by, k);
      }
      return result;
    };
    const T weight = extended(-1);
    if (values) {
      for (int c = 0; c < channels; ++c) values[c] += weight * job.data[offset + c];
      continue;
    }
    const T* cotangents = job.cotangents + point * channels;
    if (job.d_data && index[0] >= job.first_row && index[0] < job.end_row) {
      for (int c = 0; c < channels; ++c)
        job.d_data[offset + c] += weight * cotangents[c];
    }
    if (job.d_coords) {
      T dot = 0;
      for (int c = 0; c < channels; ++c) dot += cotangents[c] * job.data[offset + c];
      for (int k = 0; k < D; ++k) sums[k] += dot * extended(k);
    }
  }
  for (int k = 0; k < D; ++k) slopes[k][p] = sums[k];
}

// Returns false, having done little, if no point reaches the rows that the job owns.
template <class T, int D, int W>
bool LocateBlock(const Plan<T>& plan, const Job<T>& job, const T* coords,
                 Block<T, D, W>& block) {
  const int count = block.count, skip = plan.slabs ? 1 : 0;
  for (int p = 0; p < count; ++p) block.state[p] = block.base[p] = 0;
  for (int k = 0; k < D; ++k) {
    const int column = skip + (plan.reverse ? D - 1 - k : k);
    Locate(plan.axes[k], coords + column, D + skip, count, job.d_coords != nullptr,
           block.axes[k], block.state);
    if (k == 0 && job.end_row - job.first_row < plan.axes[0].size) {
      int reaches = 0;
      for (int p = 0; p < count; ++p) {
        const int start = block.axes[0].start[p];
        reaches |= ((start + W > job.first_row) & (start < job.end_row)) |
                   (block.state[p] & kUnusual);
      }
      if (!reaches) return false;
    }
  }
  for (int p = 0; plan.slabs && p < count; ++p) {
    const T slab = coords[p * (D + 1)];
    if (slab >= 0 && slab <= plan.slabs - 1) {
      block.base[p] = int(slab) * plan.axes[0].size * block.strides[0];
    } else {
      block.state[p] |= kLost;
    }
  }
  for (int p = 0; p < count; ++p) {
    int offset = block.base[p];
    CHAINRAX_UNROLL
    for (int k = 0; k < D; ++k) offset += block.axes[k].start[p] * block.strides[k];
    block.offset[p] = block.state[p] ? 0 : offset;
  }
  return true;
}

template <class T, int D, int W>
void ListVisits(const Block<T, D, W>& block, int stride, Visits& visits) {
  const int count = block.count, low = visits.first_row - W, high = visits.end_row;
  uint8_t is_visited[kBlock];
  for (int p = 0; p < count; ++p) {
    const int start = block.axes[0].start[p];
    is_visited[p] = (block.state[p] == 0) & (start > low) & (start < high);
  }
  int length = 0;
  if (count == kBlock && stride == kStride) {
    for (int first = 0; first < kStride; ++first) {
      CHAINRAX_UNROLL
      for (int k = 0; k < kBlock / kStride; ++k) {
        visits.points[length] = first + k * kStride;
        length += is_visited[first + k * kStride];
      }
    }
    stride = 0;
  }
  for (int first = 0; first < stride; ++first) {
    for (int p = first; p < count; p += stride) {
      visits.points[length] = p;
      length += is_visited[p];
    }
  }
  visits.count = length;
}

template <class T, int D, int W>
CHAINRAX_INLINE void FillLost(const Block<T, D, W>& __restrict block, T fill,
                              int channels, T* __restrict values) {
  const int count = block.count;
  if (channels == 1) {
    for (int p = 0; p < count; ++p)
      values[p] = block.state[p] & kLost ? fill : values[p];
    return;
  }
  uint8_t is_lost[kBlock + 8];
  for (int p = 0; p < count; ++p) is_lost[p] = block.state[p] & kLost;
  ForFlagged(is_lost, count, [&](int p) {
    for (int c = 0; c < channels; ++c) values[int64_t{p} * channels + c] = fill;
  });
}

template <int Skip, class T, int D, int W>
void WriteSlopes(const Block<T, D, W>& __restrict block, T (*__restrict slopes)[kBlock],
                 bool reverse, T* __restrict out) {
  const T* columns[D];
  for (int k = 0; k < D; ++k) columns[k] = slopes[reverse ? D - 1 - k : k];
  const int count = block.count;
  for (int p = 0; p < count; ++p) {
    if (Skip) out[p * (D + Skip)] = 0;
    CHAINRAX_UNROLL
    for (int k = 0; k < D; ++k) {
      const T slope = columns[k][p];
      out[p * (D + Skip) + Skip + k] = block.state[p] & kLost ? 0 : slope;
    }
  }
}

template <class T, int D, int W>
struct Loops {
  using Points = Block<T, D, W>;
  void (*values)(const Points&, const T*, int, T*);
  void (*slopes)(const Points&, const T*, int, const T*, T (*)[kBlock]);
  void (*scatter)(const Points&, const Visits&, int, const T*, T*);

  template <class Kind>
  static Loops Of() {
    return {Kind::Values, Kind::Slopes, Kind::Scatter};
  }
  static Loops For(int channels) {
    if constexpr (W == 2) {
      if (channels == 1) return Of<Pairs<T, D>>();
    } else {
      if (channels == 1) return Of<FewChannels<T, D, W, 1>>();
    }
    if constexpr (sizeof(T) == 4) {
      if (channels == 2) return Of<FewChannels<T, D, W, 2>>();
      if (channels == 4) return Of<FewChannels<T, D, W, 4>>();
    }
    if (channels == 3) return Of<FewChannels<T, D, W, 3>>();
    return Of<ManyChannels<T, D, W>>();
  }
};

// Under a smooth warp, the points to come read the rows just beyond these windows.
template <class T, int D, int W>
CHAINRAX_INLINE void PrefetchRows(const Block<T, D, W>& block, const T* array,
                                  int channels) {
  if (!array || channels > 4) return;
  const int64_t rows = int64_t{W + 1} * block.strides[0], least = 4 * kBlock * channels;
  const auto ahead =
      reinterpret_cast<uintptr_t>(array) + sizeof(T) * (rows > least ? rows : least);
  for (int p = 0; p < block.count; p += channels == 1 ? 8 : 4) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(ahead + sizeof(T) * block.offset[p]));
  }
}

template <class T, int D, int W>
void RunJob(const Plan<T>& plan, const Job<T>& job, int64_t begin) {
  const int channels = plan.channels, columns = D + (plan.slabs ? 1 : 0);
  const auto loops = Loops<T, D, W>::For(channels);
  Block<T, D, W> block;
  block.strides[D - 1] = channels;
  for (int k = D - 1; k > 0; --k)
    block.strides[k - 1] = block.strides[k] * plan.axes[k].size;
  Visits visits;
  visits.first_row = job.first_row;
  visits.end_row = job.end_row;
  visits.is_banded = job.end_row - job.first_row < plan.axes[0].size;
  alignas(64) T slopes[D][kBlock] = {};

  bool may_be_unusual = false;
  for (int k = 0; k < D; ++k) {
    may_be_unusual |= plan.axes[k].wraps || plan.axes[k].extrapolation == kLine;
  }
  // A short last block would cost nearly as much as a full one.
  const int64_t blocks = job.points / kBlock + 1;
  const int length =
      job.points > 8 * kBlock ? kBlock : (job.points / blocks + 8) / 8 * 8;

  for (int64_t first = begin; first < job.points; first += length) {
    const int count = block.count = Clamp<int64_t>(job.points - first, 0, length);
    PrefetchStream(job.cotangents, first, count, channels);
    PrefetchStream(job.values, first, count, channels);
    if (!LocateBlock(plan, job, job.coords + first * columns, block)) continue;
    PrefetchStream(job.d_coords, first, count, columns);
    PrefetchRows(block, job.values || job.d_coords ? job.data : nullptr, channels);

    if (job.values) {
      T* values = job.values + first * channels;
      loops.values(block, job.data, channels, values);
      FillLost(block, job.fill, channels, values);
    }
    if (job.d_coords) {
      loops.slopes(block, job.data, channels, job.cotangents + first * channels,
                   slopes);
    }
    PrefetchStream(job.coords, first + count, length, columns);
    if (job.d_data) {
      PrefetchRows<T>(block, job.d_data, channels);
      if (W > 2 || channels > 1 || visits.is_banded) {
        ListVisits(block, channels % 4 == 0 && channels > 4 ? 1 : kStride, visits);
      }
      loops.scatter(block, visits, channels, job.cotangents + first * channels,
                    job.d_data);
    }
    for (int p = 0; may_be_unusual && p < count; ++p) {
      if (block.state[p] == kUnusual) Unusual(plan, job, block, p, first + p, slopes);
    }
    if (job.d_coords) {
      T* out = job.d_coords + first * columns;
      if (plan.slabs) WriteSlopes<1>(block, slopes, plan.reverse, out);
      if (!plan.slabs) WriteSlopes<0>(block, slopes, plan.reverse, out);
    }
  }
}

template <class T>
void Dispatch(const Plan<T>& plan, const Job<T>& job) {
  int64_t done = 0;
#ifdef __AVX2__
  if constexpr (sizeof(T) == 4) done = Bilinear(plan, job);
#endif
  constexpr void (*kRunners[2][3])(const Plan<T>&, const Job<T>&, int64_t) = {
      {RunJob<T, 2, 2>, RunJob<T, 2, 3>, RunJob<T, 2, 4>},
      {RunJob<T, 3, 2>, RunJob<T, 3, 3>, RunJob<T, 3, 4>}};
  if (done < job.points) kRunners[plan.rank - 2][plan.width - 2](plan, job, done);
}

}  // namespace

namespace chainrax::CHAINRAX_ISA {
void Sample(const Plan<float>& plan, const Job<float>& job) { Dispatch(plan, job); }
void Sample(const Plan<double>& plan, const Job<double>& job) { Dispatch(plan, job); }
}  // namespace chainrax::CHAINRAX_ISA
