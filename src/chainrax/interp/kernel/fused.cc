// See fused.h. This file is built only for AVX2.
#include "fused.h"

#include "rulers.h"

namespace {

using Loops = Fused<float>;
constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr int kMostOrders = 3;  // The value, and two derivatives.
constexpr int kWidestRead = 4;
template <int Rank, int W>
constexpr int kRows = Rank > 1 ? W : 1;

// Each tap's weight and its derivatives. `pick` finds the points' pieces in a table.
template <int W, int Orders, class Pick>
CHAINRAX_INLINE void Weigh(const Axis<float>& axis, Floats t, Floats sign, Floats least,
                           Pick pick, Column<float> (*weights)[kMaxWidth], int64_t p) {
  CHAINRAX_UNROLL
  for (int tap = 0; tap < W; ++tap) {
    Floats series[W], scale = sign;
    CHAINRAX_UNROLL
    for (int k = 0; k < W; ++k) series[k] = pick(axis.table[0][tap][k]);
    // Each round of Horner's scheme leaves one more term of Taylor's series at t.
    CHAINRAX_UNROLL
    for (int order = 0; order < Orders; ++order) {
      CHAINRAX_UNROLL
      for (int k = W - 2; k >= order; --k) series[k] += series[k + 1] * t;
      if (order > 1) scale *= sign * float(order);
      Store(weights[order][tap] + p,
            order ? series[order] * scale : Max(series[0], least));
    }
  }
}

// Wide windows are weighed in a pass of their own, where the branch resolves at once.
template <int W, int Orders>
CHAINRAX_OUTLINE void WeighAxis(const Axis<float>& __restrict axis, int padded,
                                const Places<float>& __restrict places,
                                Column<float> (*__restrict weights)[kMaxWidth]) {
  const auto least = Broadcast<Floats>(axis.is_convex ? 0 : -__builtin_inff());
  for (int64_t p = 0; p < padded; p += kPoints) {
    const Ints piece = Load<int, kPoints>(places.piece + p);
    const auto weigh = [&](auto pick) CHAINRAX_LAMBDA {
      const Floats sign = Orders > 1 ? Load(places.sign + p) : Floats{};
      Weigh<W, Orders>(axis, Load(places.t + p), sign, least, pick, weights, p);
    };
    if (W <= 4 && axis.pieces <= 4 && Any(piece)) {
      weigh([&](const float* row) CHAINRAX_LAMBDA { return LookUpFour(row, piece); });
    } else if (Any(piece)) {
      weigh([&](const float* row) CHAINRAX_LAMBDA { return LookUp(row, piece); });
    } else {
      weigh([](const float* row) CHAINRAX_LAMBDA { return Broadcast<Floats>(*row); });
    }
  }
}

template <int Rank, int W, int Orders>
bool Place(const Loops& __restrict loops, const float* coords,
           Block<float>& __restrict block) {
  const Axis<float>* const __restrict axes = loops.plan->axes + (kAxes - Rank);
  Places<float>* const places = block.places + (kAxes - Rank);
  const auto weights = block.weights + (kAxes - kPlane - Rank);
  const int padded = block.padded;
  float copy[kBlock * Rank];
  if (block.count < padded)
    coords = Padded(coords, block.count * Rank, padded * Rank, copy);
  const auto filled = Broadcast<Ints>(axes->extrapolation == kFill ? kFilled : 0);
  const bool rounds_to_even = W == 1 && axes->rounds_to_even;
  Ints any_outside = {};
  Floats poison = {};
  for (int64_t p = 0; p < padded; p += kPoints) {
    PrefetchRows<Rank>(coords, p);
    Floats point[Rank];
    ReadRows<Rank>(coords + p * Rank, point);
    Reorder(loops.is_reversed, point);
    Ints offset = {}, is_outside = {};
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) {
      const Ruler& ruler = loops.rulers[k];
      const Floats given = (point[k] + ruler.shift) * ruler.scale + ruler.offset;
      const Floats x = Between(given, ruler.lower, ruler.upper);
      poison += given * 0;
      is_outside |= x != given;
      Floats anchor = _mm256_floor_ps(x);
      if (rounds_to_even) {
        anchor = _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
      } else if (W % 2) {
        anchor += Unless(x - anchor < 0.5f, Broadcast<Floats>(1.f));
      }
      anchor = Between(anchor, ruler.low, ruler.high);
      const Ints first = Convert<Ints>(anchor) + ruler.to_start;
      const Ints start = Min(Max(first, Ints{}), ruler.last_start);
      Ints piece = first - start;
      // A filled point may have any weights, and the inner ones are the quickest.
      if (W > 2) piece &= (is_outside & filled) == 0;
      offset += start * ruler.stride;
      if (k == 0) Store(places->start + p, start);

      if constexpr (W > 2) {
        Store(places[k].t + p, x - anchor);
        Store(places[k].piece + p, piece);
        if (Orders > 1) Store(places[k].sign + p, SignAt(ruler, given));
      } else {
        Store(weights[k][0][0] + p, LookUpFour(axes[k].table[0][0][0], piece));
      }
    }
    any_outside |= is_outside;
    Store(block.offset + p, offset);
    Store(block.state + p, is_outside & filled);
  }
  if (Any(poison != poison) || (axes->extrapolation > kFlat && Any(any_outside))) {
    return false;
  }
  block.states = Any(any_outside & filled) * kFilled;
  if constexpr (W > 2) {
    for (int k = 0; k < Rank; ++k) {
      WeighAxis<W, Orders>(axes[k], padded, places[k], weights[k]);
    }
  }
  return true;
}

// As `Place`, at degree 1. A window at an end needs no table there: the spline goes on
// straight, is level, or `Fades` to zero.
template <int Rank, int Orders, bool Fades>
bool PlaceLinear(const Loops& __restrict loops, const float* coords,
                 Block<float>& __restrict block) {
  const int extrapolation = loops.plan->axes[kTap].extrapolation, padded = block.padded;
  const auto weights = block.weights + (kAxes - kPlane - Rank);
  float copy[kBlock * Rank];
  if (block.count < padded)
    coords = Padded(coords, block.count * Rank, padded * Rank, copy);
  const auto filled = Broadcast<Ints>(extrapolation == kFill ? kFilled : 0);
  Ints any_outside = {};
  Floats poison = {};
  for (int64_t p = 0; p < padded; p += kPoints) {
    PrefetchRows<Rank>(coords, p);
    Floats point[Rank];
    ReadRows<Rank>(coords + p * Rank, point);
    Reorder(loops.is_reversed, point);
    Ints offset = {}, is_outside = {};
    CHAINRAX_UNROLL
    for (int k = 0; k < Rank; ++k) {
      const Ruler& ruler = loops.rulers[k];
      const Floats given = (point[k] + ruler.shift) * ruler.scale + ruler.offset;
      const Floats inside = Between(given, ruler.lower, ruler.upper);
      const Floats x = Fades ? inside : Between(given, ruler.first, ruler.last);
      poison += given * 0;
      is_outside |= inside != given;
      const Floats anchor = Between(_mm256_floor_ps(x), ruler.low, ruler.high);
      const Ints start = Convert<Ints>(anchor) + ruler.to_start;
      offset += start * ruler.stride;
      if (k == 0) Store(block.places[kAxes - Rank].start + p, start);

      const Floats t = x - anchor;
      CHAINRAX_UNROLL
      for (int tap = 0; tap < 2; ++tap) {
        Store(weights[k][0][tap] + p, LinearWeight<Fades>(t, tap));
        if (Orders == 1) continue;
        const Floats sign = SignAt(ruler, given);
        Store(weights[k][1][tap] + p, Fades ? sign * FadingSlope(t, tap)
                                      : tap ? sign
                                            : -sign);
      }
    }
    any_outside |= is_outside;
    Store(block.offset + p, offset);
    Store(block.state + p, is_outside & filled);
  }
  block.states = Any(any_outside & filled) * kFilled;
  return !Any(poison != poison) && !(extrapolation > kFlat && Any(any_outside));
}

template <int Rank>
bool Misses(const Loops& loops, const float* coords, int count, const Band& band) {
  const Axis<float>& axis = loops.plan->axes[kAxes - Rank];
  const Ruler& ruler = loops.rulers[0];
  if (count < kBlock || axis.extrapolation > kFlat) return false;
  // A window lies within its width of the point, or of the end beyond which that is.
  const float infinity = __builtin_inff();
  const float before =
      band.begin <= axis.width ? -infinity : band.begin - axis.width - axis.origin;
  const float after = band.end + axis.width >= axis.size
                          ? infinity
                          : band.end + axis.width - axis.origin;
  for (int64_t p = 0; p < kBlock; p += kPoints) {
    PrefetchRows<Rank>(coords, p + kBlock);
    Floats point[Rank];
    ReadRows<Rank>(coords + p * Rank, point);
    Reorder(loops.is_reversed, point);
    const Floats given = (point[0] + ruler.shift) * ruler.scale + ruler.offset;
    const Floats x = Between(given, ruler.lower, ruler.upper);
    if (Any(~((x < before) | (x > after)) | (given - given != 0))) return false;
  }
  return true;
}

// The weights of the value and of the first derivative, along each axis.
struct Weights {
  const Column<float> (*planes)[kMaxWidth], (*rows)[kMaxWidth], (*taps)[kMaxWidth];

  explicit Weights(const Block<float>& block)
      : planes(block.weights[0]), rows(block.weights[1]), taps(block.weights[2]) {}
};

// Adds what the rows hold from their element `First` on to `found[axis][channel]`.
template <int Rank, int W, int C, bool Slopes, int First = 0, int N>
CHAINRAX_INLINE void AddStrips(const Window& window, const Weights& weights, int64_t p,
                               const float* data, const int64_t* at,
                               Floats (&found)[N][C]) {
  constexpr int kLeft = W * C - First, kLength = kLeft >= 4 ? 4 : kLeft >= 2 ? 2 : 1;
  Floats sums[N][kLength] =
      {};  // Of the value, and of the slope by rows and by planes.
  const auto add_plane = [&](int z) CHAINRAX_LAMBDA {
    CHAINRAX_UNROLL
    for (int y = 0; y < kRows<Rank, W>; ++y) {
      Floats parts[kLength];
      ReadStrip<kLength>(data + First + z * window.plane_stride + y * window.row_stride,
                         at, parts);
      CHAINRAX_UNROLL
      for (int n = 0; n < N; ++n) {
        Floats weight =
            Rank > 1 ? Load(weights.rows[n == 1][y] + p) : Broadcast<Floats>(1.f);
        if (Rank == 3) weight *= Load(weights.planes[n == 2][z] + p);
        CHAINRAX_UNROLL
        for (int k = 0; k < kLength; ++k) sums[n][k] += parts[k] * weight;
      }
    }
  };
  CHAINRAX_ROLLED
  for (int z = 0; z < (Rank == 3 ? W : 1); ++z) add_plane(z);
  CHAINRAX_UNROLL
  for (int n = 0; n < N; ++n) {
    CHAINRAX_UNROLL
    for (int k = 0; k < kLength; ++k) {
      found[N - 1 - n][(First + k) % C] +=
          sums[n][k] * Load(weights.taps[Slopes && n == 0][(First + k) / C] + p);
    }
  }
  if constexpr (kLeft > kLength) {
    AddStrips<Rank, W, C, Slopes, First + kLength>(window, weights, p, data, at, found);
  }
}

// Reads the value, or the `Slopes` along every axis.
template <int Rank, int W, int C, bool Slopes>
void ReadFew(const Loops& __restrict loops, const Block<float>& __restrict block,
             const float* __restrict data, const Column<float>* factors,
             const float* given, const float* fill, float* __restrict out) {
  const Window window(*loops.plan);
  const Weights weights(block);
  constexpr int N = Slopes ? Rank : 1;
  const bool probes = Slopes && loops.probe;
  const int padded = block.padded;
  float whole_vectors[kBlock * kFewChannels];
  float* const rows = block.count < padded ? whole_vectors : out;
  Floats fillers[C];
  for (int c = 0; c < C; ++c) fillers[c] = Broadcast<Floats>(fill ? fill[c] : 0);
  for (int64_t p = 0; p < padded; p += kPoints) {
    int64_t at[kPoints];
    CHAINRAX_UNROLL
    for (int k = 0; k < kPoints; ++k) at[k] = block.offset[p + k];
    __builtin_prefetch(data + window.ahead + at[0]);
    if (C > 1) __builtin_prefetch(data + window.ahead + at[kPoints / 2]);
    Floats found[N][C] = {};
    AddStrips<Rank, W, C, Slopes>(window, weights, p, data, at, found);
    const Ints is_filled = Load<int, kPoints>(block.state + p) > 0;
    if (probes) {
      Floats slopes[N] = {};
      CHAINRAX_UNROLL
      for (int n = 0; n < N; ++n) {
        CHAINRAX_UNROLL
        for (int c = 0; c < C; ++c) slopes[n] += found[n][c] * Load(factors[c] + p);
        slopes[n] = Unless(is_filled, slopes[n]);
      }
      Reorder(loops.is_reversed, slopes);
      WriteRows<N>(slopes, rows + p * N);
      PrefetchRows<C>(given, p);
      PrefetchRows<N>(out, p);
      continue;
    }
    Floats values[C];
    CHAINRAX_UNROLL
    for (int c = 0; c < C; ++c) {
      values[c] = Slopes ? Floats{} : found[0][c];
      CHAINRAX_UNROLL
      for (int n = 0; n < (Slopes ? N : 0); ++n) {
        const Floats weight = Load(factors[loops.is_reversed ? N - 1 - n : n] + p);
        values[c] += Unless(weight == 0, found[n][c] * weight);
      }
      values[c] = is_filled ? fillers[c] : values[c];
    }
    WriteRows<C>(values, rows + p * C);
    PrefetchRows<C>(out, p);
  }
  if (rows != out) {
    __builtin_memcpy(out, rows, sizeof(float) * block.count * (probes ? N : C));
  }
}

// One point's value or slopes, in the vector of channels that starts at `corner`.
template <int Rank, int W, bool Slopes, int N>
CHAINRAX_INLINE void AddChannels(const Window& window, const Weights& weights,
                                 int64_t p, const float* corner, Floats (&found)[N]) {
  CHAINRAX_ROLLED
  for (int z = 0; z < (Rank == 3 ? W : 1); ++z) {
    CHAINRAX_UNROLL
    for (int y = 0; y < kRows<Rank, W>; ++y) {
      const float* row = corner + z * window.plane_stride + y * window.row_stride;
      Floats line = {}, slope = {};
      CHAINRAX_UNROLL
      for (int64_t x = 0; x < W; ++x) {
        line += Load(row + x * window.channels) * weights.taps[0][x][p];
        if (Slopes) slope += Load(row + x * window.channels) * weights.taps[1][x][p];
      }
      CHAINRAX_UNROLL
      for (int n = 0; n < N; ++n) {
        float weight = Rank > 1 ? weights.rows[n == 1][y][p] : 1;
        if (Rank == 3) weight *= weights.planes[n == 2][z][p];
        found[N - 1 - n] += (Slopes && n == 0 ? slope : line) * weight;
      }
    }
  }
}

// For a vector of channels or more. The last vector may overlap the one before.
template <int Rank, int W, bool Slopes>
void ReadMany(const Loops& __restrict loops, const Block<float>& __restrict block,
              const float* __restrict data, const Column<float>*,
              const float* __restrict given, const float* fill, float* __restrict out) {
  const Window window(*loops.plan);
  const Weights weights(block);
  constexpr int N = Slopes ? Rank : 1;
  const bool probes = Slopes && loops.probe;
  const int64_t channels = window.channels;
  const auto column = [&](int n) { return loops.is_reversed ? N - 1 - n : n; };
  for (int64_t p = 0; p < block.count; ++p, out += probes ? N : channels) {
    if (block.state[p]) {
      for (int k = 0; k < (probes ? N : channels); ++k) out[k] = fill ? fill[k] : 0;
      continue;
    }
    Floats slopes[N] = {};
    for (int done = 0; done < channels; done += kPoints) {
      const int c = Min<int>(done, channels - kPoints);
      const float* corner = data + block.offset[p] + c;
      __builtin_prefetch(corner + window.ahead);
      Floats found[N] = {};
      AddChannels<Rank, W, Slopes>(window, weights, p, corner, found);
      if (probes) {
        const Ints is_done = kLaneNumbers < done - c;
        const Floats values = Load(given + p * channels + c);
        CHAINRAX_UNROLL
        for (int n = 0; n < N; ++n) slopes[n] += Unless(is_done, found[n] * values);
        continue;
      }
      Floats value = Slopes ? Floats{} : found[0];
      CHAINRAX_UNROLL
      for (int n = 0; n < (Slopes ? N : 0); ++n) {
        const float weight = given[p * N + column(n)];
        if (weight != 0) value += found[n] * weight;
      }
      Store(out + c, value);
    }
    CHAINRAX_UNROLL
    for (int n = 0; n < N; ++n) {
      if (probes) out[column(n)] = Run<float, kPoints>{slopes[n], {}}.Sum();
    }
  }
}

// As for `ReadMany`. Where vectors overlap, the later one adds zeros.
template <int Rank, int W>
void ScatterMany(const Loops& __restrict loops, const Block<float>& __restrict block,
                 const float* __restrict values, float* __restrict sums) {
  const Window window(*loops.plan);
  const Weights weights(block);
  const int64_t channels = window.channels;
  for (int64_t p = 0; p < block.count; ++p, values += channels) {
    if (block.state[p]) continue;
    for (int done = 0; done < channels; done += kPoints) {
      const int c = Min<int>(done, channels - kPoints);
      float* const corner = sums + block.offset[p] + c;
      __builtin_prefetch(corner + window.ahead);
      __builtin_prefetch(values + kPoints * channels + c);
      const Floats value = Unless(kLaneNumbers < done - c, Load(values + c));
      Floats shares[W];
      CHAINRAX_UNROLL
      for (int x = 0; x < W; ++x) shares[x] = value * weights.taps[0][x][p];
      CHAINRAX_ROLLED
      for (int z = 0; z < (Rank == 3 ? W : 1); ++z) {
        CHAINRAX_UNROLL
        for (int y = 0; y < kRows<Rank, W>; ++y) {
          float* const row = corner + z * window.plane_stride + y * window.row_stride;
          float weight = Rank > 1 ? weights.rows[0][y][p] : 1;
          if (Rank == 3) weight *= weights.planes[0][z][p];
          CHAINRAX_UNROLL
          for (int x = 0; x < W; ++x) {
            Store(row + x * channels, Load(row + x * channels) + shares[x] * weight);
          }
        }
      }
    }
  }
}

template <int Rank, bool Slopes>
Loops::Reader* ChooseReader(int width, int channels) {
  Loops::Reader* reader = nullptr;
  if (width > kWidestRead) return reader;
  WithConstant<kWidestRead>(width, [&](auto w) {
    constexpr int W = w;
    if constexpr (W > 1 || !Slopes) {
      if (channels >= kPoints) reader = ReadMany<Rank, W, Slopes>;
      if (channels > kFewChannels) return;
      WithConstant<kFewChannels>(channels,
                                 [&](auto c) { reader = ReadFew<Rank, W, c, Slopes>; });
    }
  });
  return reader;
}

template <int Rank>
void Choose(const Plan<float>& plan, Loops& loops) {
  const Axis<float>* axes = plan.axes + (kAxes - Rank);
  unsigned orders = 1;
  for (int k = 0; k < Rank; ++k) {
    orders |= axes[k].orders;
    SetRuler(axes[k], loops.rulers[k]);
  }
  if (orders >> kMostOrders) return;
  loops.plan = &plan;
  loops.is_reversed = axes->column != 0;
  loops.misses = Misses<Rank>;
  WithConstant<kMaxWidth>(axes->width, [&](auto w) {
    constexpr int W = w, kOrders = W < kMostOrders ? W : kMostOrders;
    WithConstant<kOrders>(32 - __builtin_clz(orders), [&](auto count) {
      if constexpr (W == 2) {
        loops.place = Fades(*axes) ? PlaceLinear<Rank, count, true>
                                   : PlaceLinear<Rank, count, false>;
      } else {
        loops.place = Place<Rank, W, count>;
      }
    });
  });
  const bool sums_values = !plan.has_weights && AreValues(plan.summed);
  if (sums_values && plan.channels >= kPoints) {
    WithConstant<kMaxWidth>(axes->width,
                            [&](auto w) { loops.scatter = ScatterMany<Rank, w>; });
  }
  const auto of_slopes = ChooseReader<Rank, true>(axes->width, plan.channels);
  if (AreSlopes(plan, plan.probed)) loops.probe = of_slopes;
  if (plan.probed.count) return;
  if (plan.has_weights && AreSlopes(plan, plan.summed)) loops.gather = of_slopes;
  if (sums_values) loops.gather = ChooseReader<Rank, false>(axes->width, plan.channels);
}

}  // namespace

namespace chainrax::CHAINRAX_ISA {

void ChooseFused(const Plan<float>& plan, Loops& loops) {
  if (!SuitsRulers(plan)) return;
  WithConstant<3>(plan.columns, [&](auto rank) { Choose<rank>(plan, loops); });
}

}  // namespace chainrax::CHAINRAX_ISA
