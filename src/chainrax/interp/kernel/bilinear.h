// Degree 1 on one channel of a float32 image, with AVX2. So little arithmetic falls on
// each point that the general loops spend most of their time passing arrays between
// them. Here eight points at a time stay in registers for most of the way.
#ifndef CHAINRAX_BILINEAR_H_
#define CHAINRAX_BILINEAR_H_

#include <immintrin.h>

#include "windows.h"

namespace {

// Two numbers for each of eight points.
struct Two {
  __m256 first, second;

  // `pair(p)` is the address of the numbers of point p.
  template <class Pair>
  static CHAINRAX_INLINE Two Gather(Pair pair) {
    const auto one = [&](int p) CHAINRAX_LAMBDA {
      double both;
      __builtin_memcpy(&both, pair(p), sizeof(both));
      return _mm256_set1_pd(both);
    };
    const auto four = [&](int p) CHAINRAX_LAMBDA {
      return _mm256_castpd_ps(
          _mm256_blend_pd(_mm256_blend_pd(one(p), one(p + 1), 2),
                          _mm256_blend_pd(one(p + 4), one(p + 5), 8), 12));
    };
    return Unzip(four(0), four(2));
  }
  static CHAINRAX_INLINE Two Load(const float* pairs) {
    const auto four = [&](int k) CHAINRAX_LAMBDA {
      const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(pairs + k));
      return _mm256_insertf128_ps(low, _mm_loadu_ps(pairs + k + 8), 1);
    };
    return Unzip(four(0), four(4));
  }
  CHAINRAX_INLINE void Store(float* pairs) const {
    const auto four = [&](int k, __m256 zipped) CHAINRAX_LAMBDA {
      _mm_storeu_ps(pairs + k, _mm256_castps256_ps128(zipped));
      _mm_storeu_ps(pairs + k + 8, _mm256_extractf128_ps(zipped, 1));
    };
    four(0, _mm256_unpacklo_ps(first, second));
    four(4, _mm256_unpackhi_ps(first, second));
  }
  CHAINRAX_INLINE __m256 Dot(const Two& other) const {
    return first * other.first + second * other.second;
  }
  CHAINRAX_INLINE Two operator*(__m256 factor) const {
    return {first * factor, second * factor};
  }

 private:
  // From the pairs of the points 0, 1, 4, 5 and those of 2, 3, 6, 7.
  static CHAINRAX_INLINE Two Unzip(__m256 a, __m256 b) {
    return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
  }
};

// Eight points along one axis.
struct Placed {
  Two weights, slopes;
  __m256 kept;  // All ones, unless the point is lost.
  __m256i start;
};

class LinearAxis {
 public:
  static bool Fits(const Axis<float>& axis) {
    return axis.extrapolation <= kFlat && !axis.wraps && axis.low >= -1 &&
           axis.high <= axis.size;
  }

  // A window starts at most one after its anchor, and at most two before it. So the
  // distance picks the piece, out of a table that fits half a register.
  explicit LinearAxis(const Axis<float>& axis) : axis_(axis) {
    for (int distance = -1; distance <= 2; ++distance) {
      const int anchor = distance > 0 ? axis.size - 2 + distance : distance;
      const auto& table = axis.table[PieceOf(axis, Clamp(anchor, axis.low, axis.high))];
      for (int entry = 0; entry < 4; ++entry) {
        float* lanes = powers_[entry / 2][entry % 2];
        lanes[distance & 3] = lanes[4 + (distance & 3)] = table[entry / 2][entry % 2];
      }
    }
  }

  // See `Extrapolate` and `Locate`.
  template <bool kSlopes>
  CHAINRAX_INLINE void Place(__m256 coordinate, Placed& out) const {
    const __m256 given = (coordinate + axis_.shift) * axis_.scale + axis_.offset;
    const __m256 x = _mm256_min_ps(_mm256_max_ps(given, _mm256_set1_ps(axis_.lower)),
                                   _mm256_set1_ps(axis_.upper));
    const __m256 inside = _mm256_cmp_ps(x, given, _CMP_EQ_OQ);
    const __m256i anchor =
        Between(_mm256_cvttps_epi32(_mm256_floor_ps(x)), axis_.low, axis_.high);
    const __m256i start = Between(anchor, 0, axis_.size - 2);
    const auto power = [&](int tap, int k) CHAINRAX_LAMBDA {
      return _mm256_permutevar_ps(_mm256_load_ps(powers_[tap][k]),
                                  _mm256_sub_epi32(anchor, start));
    };
    const __m256 t = x - _mm256_cvtepi32_ps(anchor);
    const Two rates = {power(0, 1), power(1, 1)};
    out.weights = {rates.first * t + power(0, 0), rates.second * t + power(1, 0)};
    out.kept =
        axis_.extrapolation == kFill ? inside : _mm256_cmp_ps(given, given, _CMP_ORD_Q);
    out.start = start;
    if constexpr (kSlopes) {
      __m256 sign = _mm256_and_ps(inside, _mm256_set1_ps(axis_.scale));
      if (axis_.still)
        sign = _mm256_and_ps(sign, __m256((x > 0) & (x < float(axis_.size - 1))));
      out.slopes = rates * sign;
    }
  }

 private:
  static CHAINRAX_INLINE __m256i Between(__m256i value, int low, int high) {
    return _mm256_min_epi32(_mm256_max_epi32(value, _mm256_set1_epi32(low)),
                            _mm256_set1_epi32(high));
  }

  const Axis<float>& axis_;
  alignas(32) float powers_[2][2][8];  // [tap][power][distance]
};

// `count` is a multiple of 8, and at most kBlock.
template <bool kValues, bool kSlopes, bool kScatter>
void BilinearBlock(const Plan<float>& plan, const LinearAxis (&axes)[2],
                   const Job<float>& job, int64_t first, int count) {
  const int width = plan.axes[1].size;
  const bool reverse = plan.reverse;
  const float *upper = job.data, *lower = job.data + width;
  alignas(32) int offsets[kBlock];
  alignas(32) float shares[2][2 * kBlock];
  Placed placed[kBlock / 8][2];
  // Two loops, since one long chain of dependent operations fills the CPU's queues.
  for (int p = 0; p < count; p += 8) {
    const Two coords = Two::Load(job.coords + 2 * (first + p));
    auto& [y, x] = placed[p / 8];
    axes[0].Place<kSlopes>(reverse ? coords.second : coords.first, y);
    axes[1].Place<kSlopes>(reverse ? coords.first : coords.second, x);
    const __m256i row = _mm256_mullo_epi32(y.start, _mm256_set1_epi32(width));
    _mm256_store_si256(reinterpret_cast<__m256i*>(offsets + p),
                       _mm256_add_epi32(row, x.start));
    PrefetchStream(job.coords, first + p + kBlock, 8, 2);
    if constexpr (kValues || kSlopes) __builtin_prefetch(lower + offsets[p]);
  }
  for (int p = 0; p < count; p += 8) {
    const int64_t point = first + p;
    const Placed &y = placed[p / 8][0], &x = placed[p / 8][1];
    const __m256 kept = _mm256_and_ps(y.kept, x.kept);
    Two top = {}, bottom = {};
    if constexpr (kValues || kSlopes) {
      top = Two::Gather([&](int k) CHAINRAX_LAMBDA { return upper + offsets[p + k]; });
      bottom =
          Two::Gather([&](int k) CHAINRAX_LAMBDA { return lower + offsets[p + k]; });
    }
    const Two rows = {top.Dot(x.weights), bottom.Dot(x.weights)};
    if constexpr (kValues) {
      const __m256 fill = _mm256_set1_ps(job.fill);
      _mm256_storeu_ps(job.values + point,
                       _mm256_blendv_ps(fill, rows.Dot(y.weights), kept));
    }
    if constexpr (kSlopes) {
      const __m256 cotangent = _mm256_loadu_ps(job.cotangents + point);
      const Two changes = {top.Dot(x.slopes), bottom.Dot(x.slopes)};
      const __m256 dy = _mm256_and_ps(kept, cotangent * rows.Dot(y.slopes));
      const __m256 dx = _mm256_and_ps(kept, cotangent * changes.Dot(y.weights));
      Two{reverse ? dx : dy, reverse ? dy : dx}.Store(job.d_coords + 2 * point);
    }
    if constexpr (kScatter) {
      const Two parts =
          y.weights * _mm256_and_ps(kept, _mm256_loadu_ps(job.cotangents + point));
      (x.weights * parts.first).Store(shares[0] + 2 * p);
      (x.weights * parts.second).Store(shares[1] + 2 * p);
    }
  }
  if constexpr (kScatter) {
    using Row = Run<float, 2>;
    float* const d_data = job.d_data;
    for (int start = 0; start < kStride; ++start) {
      for (int p = start; p < count; p += kStride) {
        CHAINRAX_UNROLL
        for (int r = 0; r < 2; ++r) {
          float* target = d_data + offsets[p] + r * width;
          (Row::Load(target) + Row::Load(shares[r] + 2 * p)).Store(target);
        }
      }
    }
  }
}

// Does the job's points up to the last multiple of 8, if it can, and returns how many.
int64_t Bilinear(const Plan<float>& plan, const Job<float>& job) {
  const bool is_banded = job.end_row - job.first_row < plan.axes[0].size;
  if (plan.rank != 2 || plan.width != 2 || plan.channels != 1 || plan.slabs ||
      is_banded || !LinearAxis::Fits(plan.axes[0]) || !LinearAxis::Fits(plan.axes[1])) {
    return 0;
  }
  const LinearAxis axes[2] = {LinearAxis(plan.axes[0]), LinearAxis(plan.axes[1])};
  const auto block = job.values     ? BilinearBlock<true, false, false>
                     : !job.d_data  ? BilinearBlock<false, true, false>
                     : job.d_coords ? BilinearBlock<false, true, true>
                                    : BilinearBlock<false, false, true>;
  const int64_t end = job.points / 8 * 8;
  for (int64_t first = 0; first < end; first += kBlock) {
    block(plan, axes, job, first, Clamp<int64_t>(end - first, 0, kBlock));
  }
  return end;
}

}  // namespace

#endif
