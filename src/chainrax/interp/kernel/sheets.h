// Any rank above three. The loops for a volume run once for each sheet of the window,
// and the sheet's weights along the further axes scale their terms.
#ifndef CHAINRAX_SHEETS_H_
#define CHAINRAX_SHEETS_H_

#include "block.h"

namespace {

template <class T>
struct Sheet {
  int offset;                // From the window's first element.
  const Column<T>* weights;  // Of each term. Null stands for ones.
};

template <class T>
class Sheets {
 public:
  // Gives the block room for the further axes, on the heap since they may be many.
  Sheets(const Plan<T>& plan, Block<T>& block) : plan_(plan), block_(block) {
    block.further = nullptr;
    if (plan.axis_count == kAxes) return;
    block.further = new Further<T>[plan.axis_count - kAxes];
    weights_ = new Column<T>[Max(plan.summed.count, plan.probed.count)];
    slopes_ = new Column<T>[plan.probed.count];
  }
  Sheets(const Sheets&) = delete;
  ~Sheets() {
    delete[] block_.further;
    delete[] weights_;
    delete[] slopes_;
  }

  // The offset of the last sheet.
  int Extent() const {
    int offset = 0;
    for (int k = kAxes; k < plan_.axis_count; ++k) {
      offset += (plan_.axes[k].span - 1) * plan_.axes[k].stride;
    }
    return offset;
  }

  // Sheet n, for terms with these `weights`. It is valid until the next call.
  CHAINRAX_INLINE Sheet<T> At(int n, Terms list, const Column<T>* weights) {
    return weights_ ? Weigh(n, list, weights) : Sheet<T>{0, weights};
  }

  // Adds the slopes of sheet n, which `At` gave last, and returns the sums so far.
  CHAINRAX_OUTLINE const Column<T>* AddSlopes(int n, const Column<T>* slopes) {
    for (int j = 0; j < plan_.probed.count; ++j) {
      for (int p = 0; p < block_.padded; p += kLanes<T>) {
        const Vector<T> before = n ? Load(slopes_[j] + p) : Vector<T>{};
        Store(slopes_[j] + p, before + Load(slopes[j] + p) * Load(weights_[j] + p));
      }
    }
    return slopes_;
  }

 private:
  CHAINRAX_OUTLINE Sheet<T> Weigh(int n, Terms list, const Column<T>* given) {
    int taps[kMaxAxes], offset = 0;
    for (int k = plan_.axis_count - 1; k >= kAxes; n /= plan_.axes[k--].span) {
      taps[k] = n % plan_.axes[k].span;
      offset += taps[k] * plan_.axes[k].stride;
    }
    for (int j = 0; j < list.count; ++j) {
      const Term& term = list.terms[j];
      for (int p = 0; p < block_.padded; p += kLanes<T>) {
        Vector<T> weight = given ? Load(given[j] + p) : Broadcast<Vector<T>>(T(1));
        for (int k = kAxes; k < plan_.axis_count && !term.vanishes; ++k) {
          weight *= Load(block_.WeightsAlong(k)[term.order[k]][taps[k]] + p);
        }
        Store(weights_[j] + p, weight);
      }
    }
    return {offset, weights_};
  }

  const Plan<T>& plan_;
  Block<T>& block_;
  Column<T>*weights_ = nullptr, *slopes_ = nullptr;
};

}  // namespace

#endif
