// Quicker loops for the usual case: float32, one degree on all axes, and AVX2. Each
// does in one pass, in registers, what takes the general code several.
#ifndef CHAINRAX_FUSED_H_
#define CHAINRAX_FUSED_H_

#include "block.h"

namespace chainrax::CHAINRAX_ISA {

// An axis's numbers, each in every lane.
struct Ruler {
  Vector<float> shift, scale, offset, lower, upper;
  Vector<float> low, high;                 // The anchors, less the origin.
  Vector<float> level_below, level_above;  // From these on there is no slope.
  Vector<float> first, last;  // At degree 1, the weights change only between these.
  Vector<int, kLanes<float>> to_start, last_start, stride;
};

// The loops that suit a plan. Those that do not are null.
template <class T>
struct Fused {
  // `factors` are a gather's weights or a probe's values: as columns, and as given.
  using Reader = void(const Fused&, const Block<T>&, const T* data,
                      const Column<T>* factors, const T* given, const T* fill, T* out);

  // Finds the offsets, the weights, the starts along the band's axis, and which points
  // are filled. Gives up on a point that is not finite, or needs folding.
  bool (*place)(const Fused&, const T* coords, Block<T>&) = nullptr;
  // A quick look: true only if no window reaches the band.
  bool (*misses)(const Fused&, const T* coords, int count, const Band&);
  Reader *gather = nullptr, *probe = nullptr;
  // For a block that lies within the band.
  void (*scatter)(const Fused&, const Block<T>&, const T* values, T* sums) = nullptr;

  const Plan<T>* plan;
  bool is_reversed;  // Whether the coordinates come in the opposite order to the axes.
  Ruler rulers[kAxes - kPlane];
};

template <class T>
void ChooseFused(const Plan<T>&, Fused<T>&) {}

#ifdef __AVX2__
void ChooseFused(const Plan<float>&, Fused<float>&);
#endif

}  // namespace chainrax::CHAINRAX_ISA

#endif
