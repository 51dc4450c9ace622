// The shortest way for the commonest jobs: the value and the first pullback at degree
// 1, in float32 with AVX2. With so few taps, even storing the weights would be much of
// the work, so these loops keep only each point's place in its cell.
#ifndef CHAINRAX_LINEAR_H_
#define CHAINRAX_LINEAR_H_

#include "kernel.h"

namespace chainrax::CHAINRAX_ISA {

// Does a job's blocks from point `first` on, until one needs the general code. Returns
// where that block starts. It has added nothing of it to the sums.
template <class T, class S>
int64_t RunLinear(const Plan<T>&, const Job<T, S>&, int64_t first) {
  return first;
}

#ifdef __AVX2__
int64_t RunLinear(const Plan<float>&, const Job<float, float>&, int64_t first);
#endif

}  // namespace chainrax::CHAINRAX_ISA

#endif
