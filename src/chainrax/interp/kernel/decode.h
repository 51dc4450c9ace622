// From the numbers that `run` in _backends/native.py writes, to a plan.
#ifndef CHAINRAX_DECODE_H_
#define CHAINRAX_DECODE_H_

#include <algorithm>
#include <memory>
#include <vector>

#include "kernel.h"

namespace chainrax {

template <class T>
class Decoded {
 public:
  explicit Decoded(const double* numbers) : next_(numbers) {
    Read(batch, plan.channels, plan.columns, plan.has_weights, has_fill);
    Read(plan.axis_count);
    axes_.reset(new Axis<T>[plan.axis_count]);
    plan.axes = axes_.get();
    for (int k = 0; k < plan.axis_count; ++k) axes_[k].orders = 0;
    plan.summed = ReadTerms(summed_);
    plan.probed = ReadTerms(probed_);
    for (int k = 0; k < plan.axis_count; ++k) ReadAxis(axes_[k]);

    plan.elements = plan.channels;
    plan.sheets = 1;
    const auto lay_out = [&](int k) {
      axes_[k].stride = plan.elements;
      plan.elements *= axes_[k].size;
      if (k >= kAxes) plan.sheets *= axes_[k].span;
    };
    for (int k : {kTap, kRow}) lay_out(k);
    for (int k = plan.axis_count - 1; k >= kAxes; --k) lay_out(k);
    for (int k : {kPlane, kSlice}) lay_out(k);
    plan.band_axis = axes_[kPlane].column >= 0 ? kPlane
                     : axes_[kRow].column >= 0 ? kRow
                                               : kTap;
    // Short rows pass before memory answers, and long ones would flush the cache.
    constexpr int kLookAhead = 8192 / sizeof(T);
    const Axis<T>& outer = axes_[plan.band_axis];
    plan.ahead = int64_t{outer.span + kLookAhead / outer.stride} * outer.stride;
  }

  Plan<T> plan;
  int batch;  // The number of batch axes.
  bool has_fill;

 private:
  template <class... Fields>
  void Read(Fields&... fields) {
    ((fields = static_cast<Fields>(*next_++)), ...);
  }

  Terms ReadTerms(std::vector<Term>& terms) {
    terms.resize(*next_++);
    for (Term& term : terms) {
      Read(term.vanishes);
      for (int k = 0; k < plan.axis_count; ++k) {
        Read(term.order[k]);
        if (!term.vanishes) axes_[k].orders |= 1u << term.order[k];
      }
    }
    return {terms.data(), int(terms.size())};
  }

  void ReadAxis(Axis<T>& a) {
    int ghosts;
    Read(a.column, a.size, a.width, a.lead, a.low, a.high, a.first_inner, a.last_inner);
    Read(a.extrapolation, a.not_finite, a.rounds_to_even, a.level_ends,
         a.last_from_left, a.wraps, a.is_convex);
    Read(a.shift, a.scale, a.offset, a.origin, a.lower, a.upper, a.length);
    Read(ghosts, a.pieces);
    a.span = std::min(a.width, a.size);
    for (Ghost<T>* ghost = a.ghosts; ghost < a.ghosts + ghosts; ++ghost) {
      Read(ghost->count);
      for (int k = 0; k < ghost->count; ++k) Read(ghost->sources[k], ghost->factors[k]);
    }
    for (int order = 0; order < a.width; ++order) {
      if (order == 0 || a.orders >> order & 1) Differentiate(a, order);
    }
    next_ += a.width * a.width * a.pieces;
  }

  // The polynomials come next, as [tap][power][piece].
  void Differentiate(Axis<T>& axis, int order) const {
    for (int tap = 0; tap < axis.width; ++tap) {
      for (int power = order; power < axis.width; ++power) {
        double factor = 1;
        for (int k = 0; k < order; ++k) factor *= power - k;
        const double* given = next_ + (tap * axis.width + power) * axis.pieces;
        T* row = axis.table[order][tap][power - order];
        for (int k = 0; k < kMaxPieces; ++k) {
          row[k] = factor * given[k & (axis.pieces - 1)];
        }
      }
    }
  }

  const double* next_;
  std::unique_ptr<Axis<T>[]> axes_;
  std::vector<Term> summed_, probed_;
};

}  // namespace chainrax

#endif
