// The sampler's loop over blocks of points. CHAINRAX_ISA names the build.
#include "few_channels.h"
#include "fused.h"
#include "linear.h"
#include "many_channels.h"
#include "one_point.h"
#include "sheets.h"

namespace {

// The steps of one job. All but the first work on the block that `Place` located.
template <class T>
class Sampler {
 public:
  // `by_term` has room for a column of each summed and each probed term.
  Sampler(const Plan<T>& plan, Band band, Column<T>* by_term)
      : plan_(plan),
        window_(plan),
        band_(band),
        sheets_(plan, block_),
        weights_(by_term),
        slopes_(by_term + plan.summed.count) {
    const int row = window_.taps * window_.channels;
    last_offset_ = plan.elements - (window_.planes - 1) * window_.plane_stride -
                   (window_.rows - 1) * window_.row_stride - InStrips<T>(row) -
                   sheets_.Extent();
    has_few_channels_ = window_.channels <= kFewChannels && last_offset_ >= 0;
    if (!has_few_channels_) last_offset_ = plan.elements;
    is_whole_ = band.begin == 0 && band.end == plan.axes[band.axis].size;
    for (int k = kPlane; k < band.axis; ++k) {  // The axes that the data lacks.
      for (int p = 0; p < kBlock; ++p) block_.WeightsAlong(k)[0][0][p] = 1;
    }
    for (int j = 0; j < plan.probed.count; ++j) {
      reads_slopes_ |= !plan.probed.terms[j].vanishes;
      for (int p = 0; p < kBlock && plan.probed.terms[j].vanishes; ++p)
        slopes_[j][p] = 0;
    }
    if (has_few_channels_ || window_.channels > kFewChannels) ChooseFused(plan, fused_);
  }

  // Returns false, having done little, if the block is left to other bands.
  template <class S>
  bool Place(const S* coords, int count, bool gathers) {
    block_.count = count;
    block_.padded = (count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
    if constexpr (std::is_same_v<S, T>) {
      if (fused_.place) {
        if (!is_whole_ && fused_.misses(fused_, coords, count, band_)) return false;
        const bool reads_strips =
            gathers ? !fused_.gather : reads_slopes_ && !fused_.probe;
        if (fused_.place(fused_, coords, block_) && !(reads_strips && Overreaches())) {
          fused_coords_ = coords;
          return ReachesBand();
        }
      }
    }
    return PlaceInFull(coords);
  }

  // Of the bands that a block reaches, that of its first point finds its slopes.
  bool OwnsBlock() const {
    const int start = block_.places[band_.axis].start[0];
    return start >= band_.begin && start < band_.end;
  }

  void Read(const T* values, const T* weights) {
    const int count = block_.count, padded = block_.padded;
    values_ = values;
    if (values && has_few_channels_) {
      Unpack(values, window_.channels, count, padded, by_channel_);
    }
    given_weights_ = weights;
    if (weights) Unpack(weights, plan_.summed.count, count, padded, weights_);
  }

  void Gather(const T* data, const T* fill, T* out) {
    const int64_t channels = window_.channels;
    if (fused_coords_ && fused_.gather) {
      fused_.gather(fused_, block_, data, weights_, given_weights_, fill, out);
    } else if (has_few_channels_ && plan_.summed.count) {
      alignas(64) Column<T> sums[kFewChannels];
      for (int n = 0; n < plan_.sheets; ++n) {
        const Sheet<T> sheet = sheets_.At(n, plan_.summed, Weights());
        GatherFew(plan_, block_, data + sheet.offset, sheet.weights, n > 0, sums);
      }
      PackWithFill(block_, sums, channels, fill, out);
    } else {
      for (int n = 0; n < (data ? plan_.sheets : 1); ++n) {
        const Sheet<T> sheet = sheets_.At(n, plan_.summed, Weights());
        WithConstant<kMaxWidth>(window_.taps, [&](auto taps) {
          GatherMany<taps>(plan_, block_, data + sheet.offset, sheet.weights, fill,
                           n > 0, out);
        });
      }
    }
    if (data) SingleOutNonFinite(out, channels);
    ForAlone([&](int p) {
      GatherOne(plan_, block_, p, data, Weights(), out + p * channels);
    });
    for (int p = 0; fill && block_.states & kNan && p < block_.count; ++p) {
      for (int c = 0; block_.state[p] & kNan && c < channels; ++c) {
        out[p * channels + c] = __builtin_nan("");
      }
    }
  }

  void Scatter(T* sums) {
    const int64_t channels = window_.channels;
    SingleOutNonFinite(values_, channels);
    if (given_weights_) SingleOutNonFinite(given_weights_, plan_.summed.count);
    const bool is_within_band = IsWithinBand();
    if (fused_coords_ && fused_.scatter && is_within_band) {
      return fused_.scatter(fused_, block_, values_, sums);
    }
    if (band_.axis == kTap && !is_within_band) SingleOutStraddlers();
    const bool is_cube = window_.rows == window_.taps &&
                         (band_.axis == kRow || window_.planes == window_.taps);
    const bool visits_all =
        has_few_channels_ && is_cube && is_within_band && !(block_.states & kAlone);
    for (int n = 0; n < plan_.sheets; ++n) {
      const Sheet<T> sheet = sheets_.At(n, plan_.summed, Weights());
      for (int j = 0; j < plan_.summed.count; ++j) {
        ScatterTerm(plan_.summed.terms[j], sheet.weights ? sheet.weights[j] : nullptr,
                    visits_all, sums + sheet.offset);
      }
    }
    ForAlone([&](int p) {
      ScatterOne(plan_, block_, p, values_ + p * channels, Weights(), band_, sums);
    });
  }

  void Probe(const T* data, T* out) {
    const int64_t terms = plan_.probed.count;
    if (fused_coords_ && fused_.probe) {
      fused_.probe(fused_, block_, data, by_channel_, values_, nullptr, out);
    } else {
      const Column<T>* slopes = slopes_;
      for (int n = 0; n < plan_.sheets; ++n) {
        const Sheet<T> sheet = sheets_.At(n, plan_.probed, nullptr);
        if (has_few_channels_) {
          ProbeFew(plan_, block_, data + sheet.offset, by_channel_, slopes_);
        } else {
          WithConstant<kMaxWidth>(window_.taps, [&](auto taps) {
            ProbeMany<taps>(plan_, block_, data + sheet.offset, values_, slopes_);
          });
        }
        if (sheet.weights) slopes = sheets_.AddSlopes(n, slopes_);
      }
      Pack(slopes, terms, block_.count, out);
    }
    SingleOutNonFinite(out, terms, values_);
    ForAlone([&](int64_t p) {
      ProbeOne(plan_, block_, p, data, values_ + p * window_.channels, out + p * terms);
    });
  }

 private:
  // For any plan and any points, and with all that one_point.h needs.
  template <class S>
  CHAINRAX_OUTLINE bool PlaceInFull(const S* coords) {
    fused_coords_ = nullptr;
    const int padded = block_.padded;
    alignas(64) Column<S> columns[kMaxAxes];
    Unpack(coords, plan_.columns, block_.count, padded, columns);
    for (int p = 0; p < kBlock; ++p) block_.state[p] = block_.offset[p] = 0;
    const auto locate = [&](int k) {
      const Axis<T>& axis = plan_.axes[k];
      if (axis.column >= 0)
        Locate(axis, columns[axis.column], block_.PlacesAlong(k), block_);
    };
    locate(band_.axis);
    if (!ReachesBand()) return false;
    for (int k = 0; k < plan_.axis_count; ++k) {
      if (k != band_.axis) locate(k);
    }
    const int last_offset = last_offset_;
    int states = 0;
    for (int p = 0; p < padded; ++p) {
      states |= block_.state[p] |= block_.offset[p] > last_offset ? kAlone : 0;
      block_.offset[p] = Min(block_.offset[p], last_offset);
    }
    block_.states = states;
    WeighAll(plan_, block_);
    return true;
  }

  void ScatterTerm(const Term& term, const T* weights, bool visits_all, T* sums) {
    uint8_t list[kBlock + 1], *const visits = visits_all ? nullptr : list;
    const int stride = has_few_channels_ ? kStride : 1;
    const int count = visits_all ? block_.count : ListVisits(weights, stride, list);
    if (!count) return;
    WithConstant<kMaxWidth>(window_.taps, [&](auto taps) {
      constexpr int W = taps;
      if (!has_few_channels_) {
        return ScatterMany<W>(window_, block_, term, values_, weights, visits, count,
                              band_, sums);
      }
      WithConstant<kFewChannels>(window_.channels, [&](auto c) {
        const auto scatter = band_.axis == kPlane ? ScatterFew<W, c, true, T>
                                                  : ScatterFew<W, c, false, T>;
        scatter(window_, block_, term, by_channel_, weights, visits, count, band_,
                sums);
      });
    });
  }

  bool Overreaches() const {
    int most = 0;
    for (int p = 0; p < block_.padded; ++p) most = Max(most, block_.offset[p]);
    return most > last_offset_;
  }

  const Column<T>* Weights() const { return given_weights_ ? weights_ : nullptr; }

  CHAINRAX_INLINE bool IsInBand(int start) const {
    return (start > band_.begin - plan_.axes[band_.axis].span) & (start < band_.end);
  }

  bool IsWithinBand() const {
    if (is_whole_) return true;
    const int* starts = block_.places[band_.axis].start;
    const int last_start = band_.end - plan_.axes[band_.axis].span;
    int leaves = 0;
    for (int p = 0; p < block_.padded; ++p) {
      leaves |= (starts[p] < band_.begin) | (starts[p] > last_start);
    }
    return !leaves;
  }

  bool ReachesBand() const {
    if (OwnsBlock()) return true;
    const int* starts = block_.places[band_.axis].start;
    int reaches = 0;
    for (int p = 0; p < block_.padded; ++p) {
      reaches |= IsInBand(starts[p]) | (block_.state[p] & kAlone);
    }
    return reaches;
  }

  // The points that a vectorised scatter visits, in order. Returns how many.
  int ListVisits(const T* weights, int stride, uint8_t* __restrict visits) const {
    const int* starts = block_.places[band_.axis].start;
    const int count = block_.count;
    int is_visited[kBlock], length = 0;
    for (int p = 0; p < block_.padded; ++p) {
      is_visited[p] = ((block_.state[p] & kSkipped) == 0) & IsInBand(starts[p]);
    }
    for (int p = 0; weights && p < block_.padded; ++p) is_visited[p] &= weights[p] != 0;
    const auto visit = [&](int p) CHAINRAX_LAMBDA {
      visits[length] = p;
      length += is_visited[p];
    };
    for (int first = 0; first < stride; ++first) {
      if (count == kBlock && stride == kStride) {
        CHAINRAX_UNROLL
        for (int k = 0; k < kBlock; k += kStride) visit(first + k);
      } else {
        for (int p = first; p < count; p += stride) visit(p);
      }
    }
    return length;
  }

  // Marks the points where a zero, among their weights or their `values`, may have met
  // a number that is not finite in `rows`.
  CHAINRAX_INLINE void SingleOutNonFinite(const T* rows, int64_t width,
                                          const T* values = nullptr) {
    // Wide rows take longer to look through than the weights.
    if (width > kFewChannels || !AreFinite(rows, block_.count * width)) {
      SingleOutZeros(rows, width, values);
    }
  }

  CHAINRAX_OUTLINE void SingleOutZeros(const T* rows, int64_t width, const T* values) {
    const int padded = block_.padded, channels = window_.channels;
    Column<int> has_zero = {};
    for (int k = band_.axis; k < plan_.axis_count; ++k) {
      const Axis<T>& axis = plan_.axes[k];
      for (int order = 0; axis.orders >> order; ++order) {
        for (int tap = 0; axis.orders >> order & 1 && tap < axis.span; ++tap) {
          const T* weights = block_.WeightsAlong(k)[order][tap];
          for (int p = 0; p < padded; ++p)
            has_zero[p] |= (weights[p] < kTiny<T>)&(weights[p] > -kTiny<T>);
        }
      }
    }
    int is_possible = values != nullptr;
    for (int p = 0; p < padded; ++p)
      is_possible |= has_zero[p] &= !(block_.state[p] & kSkipped);
    if (!is_possible) return;
    SingleOut([&](int64_t p) {
      if (!has_zero[p] && !values) return false;
      return !AreFinite(rows + p * width, width) &&
             (has_zero[p] || CountZeros(values + p * channels, channels));
    });
  }

  // The vectorised loops write whole rows, which a band of a signal may cut.
  CHAINRAX_OUTLINE void SingleOutStraddlers() {
    SingleOut([&](int p) {
      const int start = block_.places[kTap].start[p];
      return IsInBand(start) &
             ((start < band_.begin) | (start + window_.taps > band_.end));
    });
  }

  template <class Test>
  CHAINRAX_INLINE void SingleOut(Test test) {
    for (int p = 0; p < block_.count; ++p) {
      if (!test(p) || block_.state[p] & kSkipped) continue;
      if (fused_coords_) PlaceInFull(fused_coords_);
      block_.states |= block_.state[p] |= kAlone;
    }
  }

  template <class Visit>
  CHAINRAX_INLINE void ForAlone(Visit visit) const {
    for (int p = 0; block_.states & kAlone && p < block_.count; ++p) {
      if ((block_.state[p] & kSkipped) == kAlone) visit(p);
    }
  }

  Block<T> block_;
  alignas(64) Column<T> by_channel_[kFewChannels];
  const Plan<T>& plan_;
  const Window window_;
  const Band band_;
  Sheets<T> sheets_;
  Column<T>*const weights_, *const slopes_;
  const T *values_, *given_weights_;
  // The last strip of a row may reach past its window, but not past the image.
  int64_t last_offset_;
  bool has_few_channels_, is_whole_, reads_slopes_ = false;
  Fused<T> fused_;
  const T* fused_coords_ = nullptr;  // Those of the block, if `fused_` placed it.
};

}  // namespace

namespace chainrax::CHAINRAX_ISA {

template <class T, class S>
void Sample(const Plan<T>& plan, const Job<T, S>& job) {
  int64_t first = RunLinear(plan, job, 0);
  if (first >= job.points) return;
  const int terms = plan.summed.count + plan.probed.count;
  void* by_term = __builtin_alloca_with_align((terms + 1) * sizeof(Column<T>), 512);
  Sampler<T> sampler(plan, {plan.band_axis, job.band_begin, job.band_end},
                     static_cast<Column<T>*>(by_term));
  for (; first < job.points; first = RunLinear(plan, job, first + kBlock)) {
    const auto at = [first](auto* rows, int width) {
      return rows ? rows + first * width : nullptr;
    };
    const int count = Min<int64_t>(job.points - first, kBlock);
    if (!sampler.Place(at(job.coords, plan.columns), count, job.gathered)) continue;
    sampler.Read(at(job.values, plan.channels), at(job.weights, plan.summed.count));
    if (job.gathered)
      sampler.Gather(job.data, job.fill, at(job.gathered, plan.channels));
    // Probing may single out points, and must not change the order of the sums.
    if (job.sums) sampler.Scatter(job.sums);
    if (job.slopes && sampler.OwnsBlock()) {
      sampler.Probe(job.data, at(job.slopes, plan.probed.count));
    }
  }
}

template void Sample(const Plan<float>&, const Job<float, float>&);
template void Sample(const Plan<float>&, const Job<float, double>&);
template void Sample(const Plan<double>&, const Job<double, double>&);

}  // namespace chainrax::CHAINRAX_ISA
