// See linear.h. This file is built only for AVX2.
#include "linear.h"

#include "rulers.h"

namespace {

using FloatJob = Job<float, float>;

// Where a block's points lie.
template <int Rank>
struct alignas(64) Cells {
  Column<int> offset, is_kept;  // The second is a mask, which is off for the fill.
  Column<float> t[Rank];        // From the window's first sample.
  Column<float> sign[Rank];     // The derivative of t by the coordinate.
};

// What all blocks of a job share.
template <int Rank>
struct Layout {
  Ruler rulers[Rank];
  int64_t strides[Rank], ahead;
  int extrapolation, origin;  // The second is the offset of the coordinates' zero.
  bool is_reversed;
};

// Returns false if a coordinate is not finite, or needs folding.
template <int Rank, bool Pulls>
CHAINRAX_OUTLINE bool Place(const Layout<Rank>& __restrict layout, const float* coords,
                            int padded, Cells<Rank>& __restrict cells) {
  const auto always = Broadcast<Ints>(layout.extrapolation == kFill ? 0 : -1);
  const bool is_reversed = layout.is_reversed;
  const auto origin = Broadcast<Ints>(layout.origin);
  Ints all_inside = ~Ints{};
  Floats sum = {};
  for (int64_t p = 0; p < padded; p += kPoints) {
    PrefetchRows<Rank>(coords, p);
    Floats point[Rank];
    ReadRows<Rank>(coords + p * Rank, point);
    Reorder(is_reversed, point);
    Ints offset = origin, is_inside = ~Ints{};
    Floats givens = -Floats{};
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) {
      const Ruler& ruler = layout.rulers[k];
      const Floats given = (point[k] + ruler.shift) * ruler.scale + ruler.offset;
      const Floats x = Between(given, ruler.first, ruler.last);
      const Floats anchor = Between(_mm256_floor_ps(x), ruler.low, ruler.high);
      givens += given;
      is_inside &= (given >= ruler.lower) & (given <= ruler.upper);
      offset += Convert<Ints>(anchor) * ruler.stride;
      Store(cells.t[k] + p, x - anchor);
      if (Pulls) Store(cells.sign[k] + p, SignAt(ruler, given));
    }
    sum += givens;
    all_inside &= is_inside;
    Store(cells.offset + p, offset);
    Store(cells.is_kept + p, is_inside | always);
  }
  return AreFinite(sum) && (layout.extrapolation <= kFlat || !Any(~all_inside));
}

// Whether `PlaceByDefault` will do: the coordinates are indices, the outer half cells
// are level, the fill lies beyond them, and a float holds any offset.
bool HasDefaults(const Plan<float>& plan) {
  bool has_defaults = plan.elements < 1 << 24;
  for (int k = plan.band_axis; k < kAxes; ++k) {
    const Axis<float>& axis = plan.axes[k];
    has_defaults &= axis.column == k - plan.band_axis && axis.shift == 0 &&
                    axis.scale == 1 && axis.offset == 0 && axis.origin == 0 &&
                    axis.last_from_left && !axis.level_ends && axis.lower <= 0 &&
                    axis.upper >= axis.size - 1 && axis.extrapolation == kFill &&
                    axis.not_finite == kTakesFill;
  }
  return has_defaults;
}

// As `Place`, in two thirds of the operations.
template <int Rank, bool Pulls>
CHAINRAX_OUTLINE bool PlaceByDefault(const Layout<Rank>& __restrict layout,
                                     const float* coords, int padded,
                                     Cells<Rank>& __restrict cells) {
  for (int64_t p = 0; p < padded; p += kPoints) {
    PrefetchRows<Rank>(coords, p);
    Floats point[Rank], offset = -Floats{};
    ReadRows<Rank>(coords + p * Rank, point);
    Ints is_inside = ~Ints{};
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) {
      const Ruler& ruler = layout.rulers[k];
      const Floats x = Between(point[k], Floats{}, ruler.last);
      const Floats anchor = _mm256_min_ps(_mm256_floor_ps(x), ruler.high);
      is_inside &= (point[k] >= ruler.lower) & (point[k] <= ruler.upper);
      offset += anchor * Convert<Floats>(ruler.stride);
      Store(cells.t[k] + p, x - anchor);
      if (Pulls) Store(cells.sign[k] + p, (x == point[k]) & Ints(ruler.scale));
    }
    Store(cells.offset + p, Convert<Ints>(offset));
    Store(cells.is_kept + p, is_inside);
  }
  return true;
}

// The two weights along an axis, and their derivatives.
template <bool Fades>
struct Pair {
  Floats t;

  CHAINRAX_INLINE Floats Weight(int tap) const { return LinearWeight<Fades>(t, tap); }
  CHAINRAX_INLINE Floats Blend(Floats a, Floats b) const {
    return a * Weight(0) + b * Weight(1);
  }
  CHAINRAX_INLINE Floats Slope(Floats a, Floats b) const {
    return Fades ? a * FadingSlope(t, 0) + b * FadingSlope(t, 1) : b - a;
  }
};

template <int Rank, bool Fades>
struct Pairs {
  Pair<Fades> along[Rank];

  CHAINRAX_INLINE Pairs(const Cells<Rank>& cells, int64_t p) {
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) along[k].t = Load(cells.t[k] + p);
  }

  // Blends the corners that differ along the axes from K on, and takes the slope along
  // axis `sloped`, if that is one of them.
  template <int K = 0>
  CHAINRAX_INLINE Floats Reduce(const Floats* corners, int sloped) const {
    if constexpr (K == Rank) {
      return *corners;
    } else {
      const Floats a = Reduce<K + 1>(corners, sloped);
      const Floats b = Reduce<K + 1>(corners + (1 << (Rank - 1 - K)), sloped);
      return K == sloped ? along[K].Slope(a, b) : along[K].Blend(a, b);
    }
  }
};

// The offset of a window's row.
template <int Rank>
CHAINRAX_INLINE int64_t RowOffset(const Layout<Rank>& layout, int row) {
  if constexpr (Rank == 1) return 0;
  return (row & 1 ? layout.strides[Max(Rank - 2, 0)] : 0) +
         (row & 2 ? layout.strides[0] : 0);
}

// The 2 * C numbers of one row, at a vector of points.
template <int Rank, int C>
CHAINRAX_INLINE void ReadRow(const float* row, const int64_t* at, Floats* numbers) {
  CHAINRAX_UNROLL
  for (int k = 0; k + 4 <= 2 * C; k += 4) ReadStrip<4>(row + k, at, numbers + k);
  if (C % 2) ReadStrip<2>(row + 2 * C - 2, at, numbers + 2 * C - 2);
}

// Widens the offsets of a vector of points, and asks for what lies `ahead` of them.
template <int C>
CHAINRAX_INLINE void Offsets(const int* offsets, const float* ahead, int64_t* at) {
  CHAINRAX_UNROLL
  for (int k = 0; k < kPoints; ++k) at[k] = offsets[k];
  __builtin_prefetch(ahead + at[0]);
  if (C > 1) __builtin_prefetch(ahead + at[kPoints / 2]);
}

// Returns whether all values but the fill are finite.
template <int Rank, int C, bool Fades>
CHAINRAX_OUTLINE bool Gather(const Layout<Rank>& __restrict layout,
                             const Cells<Rank>& __restrict cells, int padded,
                             const float* __restrict data, const float* fill,
                             float* __restrict out) {
  Floats fillers[C], sum = {};
  for (int c = 0; c < C; ++c) fillers[c] = Broadcast<Floats>(fill ? fill[c] : 0);
  for (int64_t p = 0; p < padded; p += kPoints) {
    int64_t at[kPoints];
    Offsets<C>(cells.offset + p, data + layout.ahead, at);
    const Pairs<Rank, Fades> pairs(cells, p);
    Floats corners[C][1 << Rank];
    CHAINRAX_UNROLL
    for (int row = 0; row < 1 << (Rank - 1); ++row) {
      Floats numbers[2 * C];
      ReadRow<Rank, C>(data + RowOffset(layout, row), at, numbers);
      CHAINRAX_UNROLL
      for (int k = 0; k < 2 * C; ++k) corners[k % C][2 * row + k / C] = numbers[k];
    }
    const Floats is_kept = Floats(Load<int, kPoints>(cells.is_kept + p));
    Floats values[C], all = -Floats{};
    CHAINRAX_UNROLL
    for (int c = 0; c < C; ++c) {
      const Floats value = pairs.Reduce(corners[c], -1);
      all += value;
      values[c] = _mm256_blendv_ps(fillers[c], value, is_kept);
    }
    sum += Floats(Ints(all) & Ints(is_kept));
    WriteRows<C>(values, out + p * C);
    PrefetchRows<C>(out, p);
  }
  return AreFinite(sum);
}

// Returns whether all slopes are finite.
template <int Rank, int C, bool Fades>
CHAINRAX_OUTLINE bool Probe(const Layout<Rank>& __restrict layout,
                            const Cells<Rank>& __restrict cells, int padded,
                            const float* __restrict data,
                            const float* __restrict values, float* __restrict out) {
  const bool is_reversed = layout.is_reversed;
  Floats sum = {};
  for (int64_t p = 0; p < padded; p += kPoints) {
    int64_t at[kPoints];
    Offsets<C>(cells.offset + p, data + layout.ahead, at);
    Floats factors[C], corners[1 << Rank];
    ReadRows<C>(values + p * C, factors);
    CHAINRAX_UNROLL
    for (int row = 0; row < 1 << (Rank - 1); ++row) {
      Floats numbers[2 * C];
      ReadRow<Rank, C>(data + RowOffset(layout, row), at, numbers);
      CHAINRAX_UNROLL
      for (int k = 0; k < 2 * C; ++k) {
        Floats& corner = corners[2 * row + k / C];
        corner = C == 1  ? numbers[k]
                 : k % C ? corner + numbers[k] * factors[k % C]
                         : numbers[k] * factors[0];
      }
    }
    const Pairs<Rank, Fades> pairs(cells, p);
    const Ints is_kept = Load<int, kPoints>(cells.is_kept + p);
    Floats slopes[Rank], all = -Floats{};
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) {
      const Floats sign = Load(cells.sign[k] + p);
      slopes[k] =
          Floats(Ints(pairs.Reduce(corners, k) * (C == 1 ? sign * factors[0] : sign)) &
                 is_kept);
      all += slopes[k];
    }
    sum += all;
    Reorder(is_reversed, slopes);
    WriteRows<Rank>(slopes, out + p * Rank);
    PrefetchRows<C>(values, p);
    PrefetchRows<Rank>(out, p);
  }
  return AreFinite(sum);
}

// Calls `add(p)` for each point, in the order that `kStride` explains.
template <class Add>
CHAINRAX_INLINE void InStrides(int count, Add add) {
  CHAINRAX_ROLLED
  for (int64_t first = 0; first < kStride; ++first) {
    if (count == kBlock) {
      CHAINRAX_UNROLL
      for (int p = 0; p < kBlock; p += kStride) add(first + p);
    } else {
      for (int p = 0; p < count; p += kStride) add(first + p);
    }
  }
}

// Returns false, having added nothing, if a value is not finite. `room` is the last
// offset at which a row of a whole vector would end within the band.
template <int Rank, int C, bool Fades>
CHAINRAX_OUTLINE bool Scatter(const Layout<Rank>& __restrict layout,
                              const Cells<Rank>& __restrict cells, int padded,
                              const float* __restrict values, int64_t room,
                              float* __restrict sums) {
  // With one channel, a strip holds two rows with their weights. Else the one row that
  // is stored is weighed later.
  constexpr bool kHoldsPlanes = C == 1 && Rank > 1;
  constexpr int kRows = 1 << (Rank - 1), kLength = kHoldsPlanes ? 2 * kRows : 2 * C;
  constexpr int kPitch = (kLength + 3) / 4 * 4;
  alignas(64) float shares[kBlock][kPitch];
  alignas(64) Column<float> by_row[kRows];
  Floats sum = {};
  Ints last = {};
  for (int64_t p = 0; p < padded; p += kPoints) {
    __builtin_prefetch(sums + layout.ahead + cells.offset[p]);
    if (C > 1) __builtin_prefetch(sums + layout.ahead + cells.offset[p + kPoints / 2]);
    last = Max(last, Load<int, kPoints>(cells.offset + p));
    const Pairs<Rank, Fades> pairs(cells, p);
    Floats factors[C], all = -Floats{}, weights[kRows];
    ReadRows<C>(values + p * C, factors);
    CHAINRAX_UNROLL
    for (int c = 0; c < C; ++c) {
      all += factors[c] =
          Floats(Ints(factors[c]) & Load<int, kPoints>(cells.is_kept + p));
    }
    sum += all;
    CHAINRAX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      weights[row] = Broadcast<Floats>(1.f);
      CHAINRAX_UNROLL
      for (int k = 0; k < Rank - 1; ++k)
        weights[row] *= pairs.along[k].Weight(row >> (Rank - 2 - k) & 1);
      if (!kHoldsPlanes) Store(by_row[row] + p, weights[row]);
    }
    CHAINRAX_UNROLL
    for (int first = 0; first < kPitch; first += 4) {
      Strips<float> strips = {};
      CHAINRAX_UNROLL
      for (int n = first; n < first + 4; ++n) {
        if (n >= kLength) continue;
        strips.parts[n - first] =
            factors[n % C] * pairs.along[Rank - 1].Weight(n / C % 2);
        if (kHoldsPlanes) strips.parts[n - first] *= weights[n / 2];
      }
      strips.Scatter([&](int k) CHAINRAX_LAMBDA { return shares[p + k] + first; });
    }
  }
  if (!AreFinite(sum)) return false;

  float* rows[kRows];
  for (int row = 0; row < kRows; ++row) rows[row] = sums + RowOffset(layout, row);
  const auto add_rows = [&](auto zeros, int64_t p) CHAINRAX_LAMBDA {
    using Row = decltype(zeros);
    const int64_t offset = cells.offset[p];
    const Row share = Row::At(shares[p]);
    CHAINRAX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      (Row::At(rows[row] + offset) + (Rank > 1 ? share * by_row[row][p] : share))
          .Write(rows[row] + offset);
    }
  };
  if constexpr (kHoldsPlanes) {
    InStrides(padded, [&](int64_t p) CHAINRAX_LAMBDA {
      const int64_t offset = cells.offset[p];
      CHAINRAX_UNROLL
      for (int row = 0; row < kRows; row += 2) {
        const auto upper = reinterpret_cast<__m64*>(rows[row] + offset);
        const auto lower = reinterpret_cast<__m64*>(rows[row + 1] + offset);
        const __m128 both = _mm_loadh_pi(__m128(_mm_loadu_si64(upper)), lower) +
                            Load<float, 4>(shares[p] + 2 * row);
        _mm_storel_pi(upper, both);
        _mm_storeh_pi(lower, both);
      }
    });
  } else if (C == 3 && Any(last > int(room))) {
    for (int p = 0; p < padded; ++p) add_rows(Run<float, 2 * C>(), p);
  } else {
    // With its padding, a row of three channels is one store in place of two.
    InStrides(padded, [&](int64_t p) CHAINRAX_LAMBDA {
      add_rows(Run<float, C == 3 ? kPitch : 2 * C>(), p);
    });
  }
  return true;
}

enum Overlap { kNone, kSome, kAll };

// How much of the windows lies in a job's band.
template <int Rank>
Overlap OverlapOf(const Layout<Rank>& layout, const Cells<Rank>& cells, int count,
                  const FloatJob& job) {
  int least = cells.offset[0], most = least;
  for (int p = 0; p < count; ++p) {
    least = Min(least, cells.offset[p]), most = Max(most, cells.offset[p]);
  }
  const int64_t stride = layout.strides[0];
  if (most < (job.band_begin - 1) * stride || least >= job.band_end * stride)
    return kNone;
  return least >= job.band_begin * stride && most < (job.band_end - 1) * stride ? kAll
                                                                                : kSome;
}

// The loops for one plan.
template <int Rank>
class Loops {
 public:
  Loops(const Plan<float>& plan, const FloatJob& job) : channels_(plan.channels) {
    const Axis<float>* axes = plan.axes + (kAxes - Rank);
    layout_.is_reversed = axes->column != 0;
    layout_.origin = 0;
    for (int k = 0; k < Rank; ++k) {
      SetRuler(axes[k], layout_.rulers[k]);
      layout_.strides[k] = axes[k].stride;
      layout_.origin += axes[k].origin * axes[k].stride;
    }
    layout_.ahead = plan.ahead;
    layout_.extrapolation = axes->extrapolation;
    is_whole_ = job.band_begin == 0 && job.band_end == axes->size;
    room_ = job.band_end * layout_.strides[0] -
            RowOffset(layout_, (1 << (Rank - 1)) - 1) - kPoints;

    if (HasDefaults(plan)) {
      place_ = job.slopes ? PlaceByDefault<Rank, true> : PlaceByDefault<Rank, false>;
    } else {
      place_ = job.slopes ? Place<Rank, true> : Place<Rank, false>;
    }
    WithConstant<kFewChannels>(channels_, [&](auto c) {
      const bool fades = Fades(*axes);
      gather_ = fades ? Gather<Rank, c, true> : Gather<Rank, c, false>;
      probe_ = fades ? Probe<Rank, c, true> : Probe<Rank, c, false>;
      scatter_ = fades ? Scatter<Rank, c, true> : Scatter<Rank, c, false>;
    });
  }

  int64_t Run(const FloatJob& job, int64_t first) {
    for (; first < job.points; first += kBlock) {
      const auto at = [first](auto* rows, int width) {
        return rows ? rows + first * width : nullptr;
      };
      FloatJob block = job;
      block.points = Min<int64_t>(job.points - first, kBlock);
      block.coords = at(job.coords, Rank);
      block.values = at(job.values, channels_);
      block.gathered = at(job.gathered, channels_);
      block.slopes = at(job.slopes, Rank);
      if (!(block.points % kPoints ? RunPadded(block) : RunBlock(block))) break;
    }
    return first;
  }

 private:
  // For whole vectors of points. Returns false if it gives up.
  CHAINRAX_OUTLINE bool RunBlock(const FloatJob& block) {
    const int count = block.points;
    if (!place_(layout_, block.coords, count, cells_)) return false;
    if (block.gathered) {
      return gather_(layout_, cells_, count, block.data, block.fill, block.gathered);
    }
    overlap_ = is_whole_ ? kAll : OverlapOf(layout_, cells_, count, block);
    if (overlap_ != kAll) return overlap_ == kNone;
    // The sums come last, since only they cannot be done again.
    return (!block.slopes ||
            probe_(layout_, cells_, count, block.data, block.values, block.slopes)) &&
           (!block.sums ||
            scatter_(layout_, cells_, count, block.values, room_, block.sums));
  }

  // Fills the last vector with copies of the last point, whose values are zero.
  CHAINRAX_OUTLINE bool RunPadded(const FloatJob& block) {
    const int count = block.points, padded = (count / kPoints + 1) * kPoints;
    float coords[kBlock * Rank], values[kBlock * kFewChannels],
        results[kBlock * kFewChannels];
    FloatJob copy = block;
    copy.points = padded;
    copy.coords = coords;
    __builtin_memcpy(coords, block.coords, sizeof(float) * count * Rank);
    for (int k = count * Rank; k < padded * Rank; ++k) coords[k] = coords[k - Rank];
    if (block.values)
      copy.values = Padded(block.values, count * channels_, padded * channels_, values);
    if (block.gathered) copy.gathered = results;
    if (block.slopes) copy.slopes = results;
    if (!RunBlock(copy)) return false;
    if (block.gathered) {
      __builtin_memcpy(block.gathered, results, sizeof(float) * count * channels_);
    } else if (block.slopes && overlap_ == kAll) {
      __builtin_memcpy(block.slopes, results, sizeof(float) * count * Rank);
    }
    return true;
  }

  Cells<Rank> cells_;
  Layout<Rank> layout_;
  decltype(&Place<Rank, true>) place_;
  decltype(&Gather<Rank, 1, true>) gather_;
  decltype(&Probe<Rank, 1, true>) probe_;
  decltype(&Scatter<Rank, 1, true>) scatter_;
  int64_t room_;
  const int channels_;
  bool is_whole_;
  Overlap overlap_;  // Of the last block.
};

}  // namespace

namespace chainrax::CHAINRAX_ISA {

int64_t RunLinear(const Plan<float>& plan, const FloatJob& job, int64_t first) {
  if (plan.axes[kTap].width != 2 || plan.channels > kFewChannels ||
      !SuitsRulers(plan) || plan.has_weights ||
      (plan.summed.count && !AreValues(plan.summed)) ||
      (job.gathered && !plan.summed.count) ||
      (plan.probed.count && !AreSlopes(plan, plan.probed))) {
    return first;
  }
  WithConstant<3>(plan.columns,
                  [&](auto rank) { first = Loops<rank>(plan, job).Run(job, first); });
  return first;
}

}  // namespace chainrax::CHAINRAX_ISA
