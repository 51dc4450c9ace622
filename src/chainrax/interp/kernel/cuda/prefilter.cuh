// The prefilter along the middle axis of (images * kLines, kSize, kInner).

// A thread's run of N neighbouring numbers of one line.
template <int N>
struct Run {
  bool exists;
  Index line, start;  // The line's number, and the offset of its first number.
  Index first;        // Along the line.

  DEVICE explicit Run(long long images) {
    constexpr Index kRuns = (kSize + N - 1) / N;
    const Index item = Index(blockIdx.x) * kThreads + threadIdx.x;
    const Index outer = item / kInner / kRuns, inner = item % kInner;
    exists = outer < Index(images) * kLines;
    line = outer * kInner + inner;
    start = exists ? outer * kSize * kInner + inner : 0;
    first = item / kInner % kRuns * N;
  }

  DEVICE Index Offset(Index along) const { return start + along * kInner; }
};

// The convolution of `Filter` in _core/filters.py, and its correction near the ends. A
// recursive filter would give a whole line to one thread.
DEVICE void Convolve(const Run<kRun>& own, const Real* samples, Real* marks,
                     Real* coefficients) {
  Real y[kRun] = {};
  bool is_finite = true;
  CHAINRAX_UNROLL
  for (int step = 1 - kReach; step < kRun + kReach - 1; ++step) {
    const Index along = own.first + step;
    const Real x = along >= 0 && along < kSize ? samples[own.Offset(along)] : 0;
    if (step >= 0 && step < kRun) is_finite &= isfinite(x);
    CHAINRAX_UNROLL
    for (int r = 0; r < kRun; ++r) {
      const int distance = step < r ? r - step : step - r;
      if (distance < kReach) y[r] += kKernel[distance] * x;
    }
  }
  if (!is_finite) marks[own.line] = 1;

  // The ends are the first kHalf and the last kEnds - kHalf samples.
  constexpr Index kHalf = kEnds / 2, kGap = kSize - kEnds;
  if (own.first < kHalf || own.first + kRun > kHalf + kGap) {
    Real modes[kModes] = {};
#pragma unroll 8
    for (int j = 0; j < kEnds; ++j) {
      const Real x = samples[own.Offset(j < kHalf ? j : j + kGap)];
      CHAINRAX_UNROLL
      for (int m = 0; m < kModes; ++m) modes[m] += kRead[j][m] * x;
    }
    CHAINRAX_UNROLL
    for (int r = 0; r < kRun; ++r) {
      const Index along = own.first + r, j = along < kHalf ? along : along - kGap;
      if (along < kHalf || (j >= kHalf && along < kSize)) {
        CHAINRAX_UNROLL
        for (int m = 0; m < kModes; ++m) y[r] += kWrite[j][m] * modes[m];
      }
    }
  }
  CHAINRAX_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (own.first + r < kSize) coefficients[own.Offset(own.first + r)] = y[r];
  }
}

// A coefficient depends on its whole line, so a NaN must go further than the
// convolution reaches, as on the other back ends. The first pass marks such lines.
DEVICE void Spoil(const Run<kSpoilRun>& own, Real* coefficients) {
#pragma unroll 1
  for (Index k = own.first; k < own.first + kSpoilRun && k < kSize; ++k) {
    coefficients[own.Offset(k)] = nanf("");
  }
}

KERNEL run(long long images, int pass, const Real* __restrict__ samples,
           Real* __restrict__ marks, Real* __restrict__ coefficients) {
  if (pass == 0) {
    if (const Run<kRun> own(images); own.exists)
      Convolve(own, samples, marks, coefficients);
  } else if (const Run<kSpoilRun> own(images); own.exists && marks[own.line] != 0) {
    Spoil(own, coefficients);
  }
}
