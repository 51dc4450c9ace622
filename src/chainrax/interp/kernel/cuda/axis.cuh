// The types of a sampler's tables, which _backends/cuda/tables.py fills in.
constexpr int kMaxWidth = 6;
enum Extrapolate { kFill, kFlat, kPeriodic, kReflect, kWrap };
enum NotFinite { kTakesFill, kTakesNan, kTakesLower, kTakesUpper };

// `Axis` and its `Ruler` in _core/plan.py, and where its numbers are.
struct Axis {
  int column, stride, size, width, lead, highest_order;
  int first_anchor, last_anchor;
  // The anchors whose windows lie within the data. Each of the others has an `Edge`.
  int first_inner, last_inner, first_edge;
  Extrapolate extrapolate;
  NotFinite not_finite;
  bool ties_to_even, level_ends, last_from_left, is_convex;
  double shift, scale, offset;
  int origin;
  double lower, upper, length;
};

// A window that passes an end. It reads stored coefficients in place of its taps.
struct Edge {
  int source[kMaxWidth];
  Real factor[kMaxWidth][kMaxWidth];  // By tap and source.
  unsigned feeds[kMaxWidth];          // For each tap, a bit for each source it reads.
};
