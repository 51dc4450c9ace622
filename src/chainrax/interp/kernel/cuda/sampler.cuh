// One gather or scatter, as _core/primitives.py defines them.
//
// kLanes neighbouring threads share a point, and each takes kPack channels at a time.
// So a warp touches few lines of the cache, and Hopper adds a whole pack in one
// request.
using Channels = Pack<Real, kPack>;
constexpr int kWarp = 32;

// The weight of a tap in the sum of the orders, and whether it counts there.
struct Summed {
  Real weight = 0;
  bool counts = false;

  DEVICE explicit Summed(const Tap& tap) {
    CHAINRAX_UNROLL
    for (int j = 0; j < kOrders; ++j) {
      if (kOrders == 1) {
        weight = tap.weight[j];
      } else if (tap.counts[j]) {
        weight += tap.weight[j];
      }
      counts |= tap.counts[j];
    }
  }
};

// Every offset is valid, so a tap that does not count is read too, and then dropped. A
// branch around the read would make each wait for the one before.
DEVICE Channels Gather(const Point& point, const Tap& factors, const Real* data) {
  Channels sum = {};
  ForEachTap(point, factors, [&](const Tap& tap) {
    const Summed summed(tap);
    const Channels read = Load<kPack>(data + tap.offset);
    CHAINRAX_UNROLL
    for (int c = 0; c < kPack; ++c) {
      sum.at[c] = summed.counts ? sum.at[c] + summed.weight * read.at[c] : sum.at[c];
    }
  });
  return sum;
}

DEVICE void Scatter(const Point& point, const Tap& factors, const Channels& values,
                    Index start, const Real* data, Real* sums, Real* slopes) {
  // A value that is not finite spoils a slope even where no tap counts.
  CHAINRAX_UNROLL
  for (int j = kOrders; j < kTerms; ++j) {
    CHAINRAX_UNROLL
    for (int c = 0; c < kPack; ++c) {
      if (!kVanishes[j]) slopes[j - kOrders] += 0 * values.at[c];
    }
  }
  ForEachTap(point, factors, [&](const Tap& tap) {
    if (const Summed summed(tap); summed.counts) {
      Channels update;
      CHAINRAX_UNROLL
      for (int c = 0; c < kPack; ++c) update.at[c] = summed.weight * values.at[c];
      AtomicAdd(sums + start + tap.offset, update);
    }
    if constexpr (kProbes > 0) {
      const Channels read = Load<kPack>(data + tap.offset);
      Real dot = 0;
      CHAINRAX_UNROLL
      for (int c = 0; c < kPack; ++c) {
        dot = values.at[c] != 0 ? dot + values.at[c] * read.at[c] : dot;
      }
      CHAINRAX_UNROLL
      for (int j = kOrders; j < kTerms; ++j) {
        Real& slope = slopes[j - kOrders];
        slope = tap.counts[j] ? slope + tap.weight[j] * dot : slope;
      }
    }
  });
}

// An array that the task lacks is null.
KERNEL run(long long images, int /*pass*/, const Coord* __restrict__ coords,
           const Real* __restrict__ data, const Real* __restrict__ values,
           const Real* __restrict__ weights, const Real* __restrict__ fill,
           Real* __restrict__ gathered, Real* __restrict__ sums,
           Real* __restrict__ slopes) {
  // The points of all images form rows of kRow. A block takes a tile of those, in which
  // each warp has a part of one row.
  constexpr int kPerWarp = kWarp / kLanes, kWarps = kThreads / kWarp;
  constexpr Index kTilesAcross = (kRow + kPerWarp - 1) / kPerWarp;
  const int warp = threadIdx.x / kWarp, slot = threadIdx.x % kWarp / kLanes;
  const int lane = threadIdx.x % kWarp % kLanes;
  const Index across = Index(blockIdx.x) % kTilesAcross * kPerWarp + slot;
  const Index at = (Index(blockIdx.x) / kTilesAcross * kWarps + warp) * kRow + across;
  const Index image = at / kPoints, within = at % kPoints;
  // A spare thread may not return, because its warp still has to sum the slopes.
  const bool has_point = slot < kPerWarp && across < kRow && image < Index(images);

  Pack<Real, kProbes ? kProbes : 1> own_slopes = {};
  if (has_point) {
    Point point;
    FindWindows(Load<kRank>(coords + (CoordsOf(image) * kPoints + within) * kRank),
                point);

    Tap factors;
    factors.offset = 0;
    CHAINRAX_UNROLL
    for (int j = 0; j < kTerms; ++j) {
      factors.weight[j] = 1;
      if (kHasWeights && j < kOrders) {
        factors.weight[j] =
            weights[(WeightsOf(image) * kPoints + within) * kOrders + j];
      }
      factors.counts[j] = factors.weight[j] != 0 && !kVanishes[j];
    }

#pragma unroll 1
    for (int c = lane * kPack; c < kChannels; c += kLanes * kPack) {
      const Real* own_data = nullptr;
      if constexpr (kGathers || kProbes > 0) {
        own_data = data + DataOf(image) * kImageSize + c;
      }
      if constexpr (kGathers) {
        Channels result = {};
        if (!point.is_filled) {
          result = Gather(point, factors, own_data);
        } else if constexpr (kHasFill) {
          result = Load<kPack>(fill + FillOf(image) * kChannels + c);
          CHAINRAX_UNROLL
          for (int k = 0; k < kPack; ++k) {
            if (point.is_nan) result.at[k] = nanf("");
          }
        }
        Store(gathered + at * kChannels + c, result);
      } else if (!point.is_filled) {
        const Index own = (ValuesOf(image) * kPoints + within) * kChannels + c;
        Scatter(point, factors, Load<kPack>(values + own), image * kImageSize + c,
                own_data, sums, own_slopes.at);
      }
    }
  }
  if constexpr (kProbes > 0) {
    CHAINRAX_UNROLL
    for (int j = 0; j < kProbes; ++j) {
      own_slopes.at[j] = SumOverLanes<kLanes>(own_slopes.at[j], lane);
    }
    if (has_point && lane == 0) Store(slopes + at * kProbes, own_slopes);
  }
}
