// Short runs of numbers in registers, on the vector extensions of GCC and Clang.
#ifndef CHAINRAX_SIMD_H_
#define CHAINRAX_SIMD_H_

#define CHAINRAX_INLINE inline __attribute__((always_inline))
#define CHAINRAX_LAMBDA __attribute__((always_inline))
#define CHAINRAX_UNROLL _Pragma("GCC unroll 16")

namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  typedef T Type;
};

template <class T>
constexpr int HeadSize(int length) {
  int size = kVectorBytes / sizeof(T);
  while (size > length) size /= 2;
  return size;
}

// Exactly N numbers, so that no load or store reaches past the end of a row.
template <class T, int N>
struct Run {
  static constexpr int kHead = HeadSize<T>(N);
  typename VectorOf<T, kHead>::Type head;
  Run<T, N - kHead> tail;

  static CHAINRAX_INLINE Run Load(const T* from) {
    Run run;
    __builtin_memcpy(&run.head, from, sizeof(run.head));
    run.tail = Run<T, N - kHead>::Load(from + kHead);
    return run;
  }
  CHAINRAX_INLINE void Store(T* to) const {
    __builtin_memcpy(to, &head, sizeof(head));
    tail.Store(to + kHead);
  }
  CHAINRAX_INLINE Run operator*(T factor) const {
    return {head * factor, tail * factor};
  }
  CHAINRAX_INLINE Run operator*(const Run& other) const {
    return {head * other.head, tail * other.tail};
  }
  CHAINRAX_INLINE Run operator+(const Run& other) const {
    return {head + other.head, tail + other.tail};
  }
  CHAINRAX_INLINE T Sum() const {
    T parts[N];
    Store(parts);
    if constexpr (N == 1) {
      return parts[0];
    } else {
      using Half = Run<T, N / 2>;
      return (Half::Load(parts) + Half::Load(parts + N / 2)).Sum();
    }
  }
};

template <class T>
struct Run<T, 0> {
  static CHAINRAX_INLINE Run Load(const T*) { return {}; }
  CHAINRAX_INLINE void Store(T*) const {}
  CHAINRAX_INLINE Run operator*(T) const { return {}; }
  CHAINRAX_INLINE Run operator*(const Run&) const { return {}; }
  CHAINRAX_INLINE Run operator+(const Run&) const { return {}; }
};

CHAINRAX_INLINE float RoundDown(float x) { return __builtin_floorf(x); }
CHAINRAX_INLINE double RoundDown(double x) { return __builtin_floor(x); }

template <class T>
CHAINRAX_INLINE int Floor(T x) {
#if defined(__x86_64__) && !defined(__SSE4_1__)
  return int(x) - (x < T(int(x)));  // There is no instruction for it.
#else
  return int(RoundDown(x));
#endif
}

template <class T>
CHAINRAX_INLINE T Clamp(T value, T low, T high) {
  value = value > low ? value : low;  // In this order, NaN becomes `low`.
  return value < high ? value : high;
}

}  // namespace

#endif
