// Numbers in registers, on the vector extensions of GCC and Clang.
#ifndef CHAINRAX_SIMD_H_
#define CHAINRAX_SIMD_H_

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define CHAINRAX_INLINE inline __attribute__((always_inline))
#define CHAINRAX_LAMBDA __attribute__((always_inline))
#define CHAINRAX_OUTLINE __attribute__((noinline))
#define CHAINRAX_UNROLL _Pragma("GCC unroll 16")
// Unrolled, the next loop would only take longer to compile.
#define CHAINRAX_ROLLED _Pragma("GCC unroll 1")
// The next loop's arrays are the same or disjoint.
#ifdef __clang__
#define CHAINRAX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define CHAINRAX_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  typedef T Type;
};
template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::Type;

// What comparing two vectors of T gives.
template <class T>
using Mask = decltype(Vector<T>() < Vector<T>());

template <class T, int N = kLanes<T>>
CHAINRAX_INLINE Vector<T, N> Load(const T* from) {
  Vector<T, N> vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class T, class V>
CHAINRAX_INLINE void Store(T* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(vector));
}

template <class To, class From>
CHAINRAX_INLINE To Convert(From vector) {
  return __builtin_convertvector(vector, To);
}

template <class V, class T>
CHAINRAX_INLINE V Broadcast(T value) {
  return value - V{};
}

template <class V>
CHAINRAX_INLINE V Max(V value, V low) {
  return value > low ? value : low;  // In this order, NaN becomes `low`.
}

template <class V>
CHAINRAX_INLINE V Min(V value, V high) {
  return value < high ? value : high;
}

template <class V, class T>
CHAINRAX_INLINE V Clamp(V value, T low, T high) {
  return Min(Max(value, Broadcast<V>(low)), Broadcast<V>(high));
}

// Whether any bit is set.
template <class V>
CHAINRAX_INLINE bool Any(V vector) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    return !_mm256_testz_si256(__m256i(vector), __m256i(vector));
  }
#endif
  uint64_t words[sizeof(V) / 8], bits = 0;
  Store(words, vector);
  for (uint64_t word : words) bits |= word;
  return bits;
}

template <class T>
bool AreFinite(const T* values, int64_t count) {
  Mask<T> found = {};
  int64_t k = 0;
  for (; k + kLanes<T> <= count; k += kLanes<T>) {
    found |= Mask<T>(Load(values + k) - Load(values + k));  // NaN, or else no bits.
  }
  bool are_finite = !Any(found);
  for (; k < count; ++k) are_finite &= __builtin_isfinite(values[k]);
  return are_finite;
}

template <class T>
int CountZeros(const T* values, int count) {
  int zeros = 0;
  for (int k = 0; k < count; ++k) zeros += values[k] == 0;
  return zeros;
}

// The largest table that `LookUp` reads in one instruction.
template <class T>
constexpr int kTableSize = kVectorBytes == 32 ? kLanes<T> : 0;

template <class T>
CHAINRAX_INLINE Vector<T> LookUp([[maybe_unused]] const T* table,
                                 [[maybe_unused]] Mask<T> index) {
#ifdef __AVX2__
  if constexpr (sizeof(T) == 8) {  // As two floats.
    const Mask<T> low = (index & 3) << 1;
    index = low | (low + 1) << 32;
  }
  return Vector<T>(_mm256_permutevar8x32_ps(__m256(Load(table)), __m256i(index)));
#else
  __builtin_unreachable();
#endif
}

// A strip is 16 bytes. Shuffles within the strips of a vector are cheap everywhere.
template <class T>
constexpr int kStrip = 16 / sizeof(T);

template <class T, int Half, std::size_t... I>
CHAINRAX_INLINE Vector<T> Zip(Vector<T> a, Vector<T> b, std::index_sequence<I...>) {
  constexpr int n = kStrip<T>;
#define CHAINRAX_SOURCE (I % 2 * kLanes<T> + I / n * n + Half * n / 2 + I % n / 2)
#ifdef __clang__
  return __builtin_shufflevector(a, b, CHAINRAX_SOURCE...);
#else
  return __builtin_shuffle(a, b, Mask<T>{CHAINRAX_SOURCE...});
#endif
#undef CHAINRAX_SOURCE
}

#ifdef __AVX2__
// Two strips as one vector. On AMD's CPUs this is quicker than inserting the second.
CHAINRAX_INLINE __m256 Join(const void* low, const void* high) {
  return _mm256_blend_ps(
      _mm256_castps128_ps256(_mm_loadu_ps(static_cast<const float*>(low))),
      _mm256_broadcast_ps(static_cast<const __m128*>(high)), 0xf0);
}
#endif

// One strip of numbers for each lane: `parts[k]` holds every lane's number k.
template <class T>
struct Strips {
  static constexpr int kCount = kStrip<T>;
  Vector<T> parts[kCount];

  // `address(lane)` is where that lane's strip lies.
  template <class Address>
  static CHAINRAX_INLINE Strips Gather(Address address) {
    Strips strips;
    CHAINRAX_UNROLL
    for (int k = 0; k < kCount; ++k) {
#ifdef __AVX2__
      strips.parts[k] = Vector<T>(Join(address(k), address(kCount + k)));
#else
      strips.parts[k] = Load(address(k));
#endif
    }
    return strips.Transposed();
  }

  template <class Address>
  CHAINRAX_INLINE void Scatter(Address address) const {
    const Strips strips = Transposed();
    CHAINRAX_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const auto all = Vector<float>(strips.parts[k]);
#ifdef __AVX2__
      Store(address(k), _mm256_castps256_ps128(all));
      Store(address(kCount + k), _mm256_extractf128_ps(all, 1));
#else
      Store(address(k), all);
#endif
    }
  }

 private:
  CHAINRAX_INLINE Strips Zipped() const {
    constexpr auto lanes = std::make_index_sequence<kLanes<T>>();
    Strips zipped;
    CHAINRAX_UNROLL
    for (int k = 0; k < kCount / 2; ++k) {
      zipped.parts[2 * k] = Zip<T, 0>(parts[k], parts[k + kCount / 2], lanes);
      zipped.parts[2 * k + 1] = Zip<T, 1>(parts[k], parts[k + kCount / 2], lanes);
    }
    return zipped;
  }
  CHAINRAX_INLINE Strips Transposed() const {
    return kCount == 2 ? Zipped() : Zipped().Zipped();
  }
};

#ifdef __AVX2__
// From eight rows of K floats to a vector for each column.
template <int K>
CHAINRAX_INLINE void ReadRows(const float* rows, Vector<float>* columns) {
  // Each half of these holds a part of four rows.
  const auto part = [&](int k) CHAINRAX_LAMBDA {
    return Join(rows + 4 * k, rows + 4 * (K + k));
  };
  if constexpr (K == 1) {
    columns[0] = Load(rows);
  } else if constexpr (K == 2) {
    columns[0] = _mm256_shuffle_ps(part(0), part(1), _MM_SHUFFLE(2, 0, 2, 0));
    columns[1] = _mm256_shuffle_ps(part(0), part(1), _MM_SHUFFLE(3, 1, 3, 1));
  } else if constexpr (K == 3) {
    const __m256 xy = _mm256_shuffle_ps(part(1), part(2), _MM_SHUFFLE(2, 1, 3, 2));
    const __m256 yz = _mm256_shuffle_ps(part(0), part(1), _MM_SHUFFLE(1, 0, 2, 1));
    columns[0] = _mm256_shuffle_ps(part(0), xy, _MM_SHUFFLE(2, 0, 3, 0));
    columns[1] = _mm256_shuffle_ps(yz, xy, _MM_SHUFFLE(3, 1, 2, 0));
    columns[2] = _mm256_shuffle_ps(yz, part(2), _MM_SHUFFLE(3, 0, 3, 1));
  } else {
    const auto strips =
        Strips<float>::Gather([&](int k) CHAINRAX_LAMBDA { return rows + 4 * k; });
    for (int k = 0; k < K; ++k) columns[k] = strips.parts[k];
  }
}

// The inverse of `ReadRows`.
template <int K>
CHAINRAX_INLINE void WriteRows(const Vector<float>* columns, float* rows) {
  const auto write = [&](int k, __m256 part) CHAINRAX_LAMBDA {
    Store(rows + 4 * k, _mm256_castps256_ps128(part));
    Store(rows + 4 * (K + k), _mm256_extractf128_ps(part, 1));
  };
  if constexpr (K == 1) {
    Store(rows, columns[0]);
  } else if constexpr (K == 2) {
    write(0, _mm256_unpacklo_ps(columns[0], columns[1]));
    write(1, _mm256_unpackhi_ps(columns[0], columns[1]));
  } else if constexpr (K == 3) {
    const __m256 x = columns[0], y = columns[1], z = columns[2];
    const __m256 xy = _mm256_shuffle_ps(x, y, _MM_SHUFFLE(2, 0, 2, 0));
    const __m256 yz = _mm256_shuffle_ps(y, z, _MM_SHUFFLE(3, 1, 3, 1));
    const __m256 zx = _mm256_shuffle_ps(z, x, _MM_SHUFFLE(3, 1, 2, 0));
    write(0, _mm256_shuffle_ps(xy, zx, _MM_SHUFFLE(2, 0, 2, 0)));
    write(1, _mm256_shuffle_ps(yz, xy, _MM_SHUFFLE(3, 1, 2, 0)));
    write(2, _mm256_shuffle_ps(zx, yz, _MM_SHUFFLE(3, 1, 3, 1)));
  } else {
    const Strips<float> strips = {columns[0], columns[1], columns[2], columns[3]};
    strips.Scatter([&](int k) CHAINRAX_LAMBDA { return rows + 4 * k; });
  }
}
#endif

template <class T>
constexpr int HeadSize(int length) {
  int size = kLanes<T>;
  while (size > length) size /= 2;
  return size;
}

// Exactly N numbers, so that no load or store reaches past the end of a row.
template <class T, int N>
struct Run {
  static constexpr int kHead = HeadSize<T>(N);
  Vector<T, kHead> head;
  Run<T, N - kHead> tail;

  static CHAINRAX_INLINE Run At(const T* from) {
    return {Load<T, kHead>(from), Run<T, N - kHead>::At(from + kHead)};
  }
  CHAINRAX_INLINE void Write(T* to) const {
    Store(to, head);
    tail.Write(to + kHead);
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
  // N must be a power of two.
  CHAINRAX_INLINE T Sum() const {
    T parts[N];
    Write(parts);
    if constexpr (N == 1) {
      return parts[0];
    } else {
      using Half = Run<T, N / 2>;
      return (Half::At(parts) + Half::At(parts + N / 2)).Sum();
    }
  }
};

template <class T>
struct Run<T, 0> {
  static CHAINRAX_INLINE Run At(const T*) { return {}; }
  CHAINRAX_INLINE void Write(T*) const {}
  CHAINRAX_INLINE Run operator*(T) const { return {}; }
  CHAINRAX_INLINE Run operator*(const Run&) const { return {}; }
  CHAINRAX_INLINE Run operator+(const Run&) const { return {}; }
};

// Calls `body` with `value`, from 1 to Most, as a constant.
template <int Most, class Body>
CHAINRAX_INLINE void WithConstant(int value, Body body) {
  if constexpr (Most > 1) {
    if (value < Most) return WithConstant<Most - 1>(value, body);
  }
  body(std::integral_constant<int, Most>());
}

}  // namespace

#endif
