// CUDA's names for a CPU, so that a kernel's own source compiles and runs there.
// It includes no header, because each of a test's kernels would have to parse it.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct {
  unsigned x;
} static blockIdx, threadIdx;

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#define FOR_BOTH(name)                                          \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
namespace host {
FOR_BOTH(floor)
FOR_BOTH(rint)
inline float fmod(float x, float y) { return __builtin_fmodf(x, y); }
inline double fmod(double x, double y) { return __builtin_fmod(x, y); }
}  // namespace host
#define floor host::floor
#define rint host::rint
#define fmod host::fmod
#define isnan __builtin_isnan
#define isfinite __builtin_isfinite
#define nanf __builtin_nanf

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
void atomicAdd(T* to, T x) {
  *to += x;
}
inline void atomicAdd(float2* to, float2 x) { to->x += x.x, to->y += x.y; }
inline void atomicAdd(float4* to, float4 x) {
  to->x += x.x, to->y += x.y, to->z += x.z, to->w += x.w;
}

// The threads of a warp run from the last to the first. So what a thread asks of a
// later one has already been given, at that one's call of the same number.
constexpr int kMostShuffles = 1024;
static double shuffled[kMostShuffles][32];
static int shuffles;

template <class T>
T __shfl_down_sync(unsigned mask, T x, unsigned delta) {
  if (mask != ~0u || shuffles == kMostShuffles) __builtin_trap();
  double* const given = shuffled[shuffles++];
  const unsigned lane = threadIdx.x % 32;
  given[lane] = x;
  return lane + delta < 32 ? T(given[lane + delta]) : x;
}

template <class... Parameters>
void Call(void (*kernel)(Parameters...), void** arguments) {
  // Only braces fix the order of evaluation.
  struct Caller {
    Caller(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Caller{kernel, *static_cast<Parameters*>(*arguments++)...};
}

// Says whether every thread of each warp took part in each shuffle, as a card demands.
template <class Kernel>
bool RunGrid(Kernel kernel, unsigned blocks, unsigned threads, void** arguments) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    int of_the_warp = 0;
    for (threadIdx.x = threads; threadIdx.x--;) {
      shuffles = 0;
      Call(kernel, arguments);
      if (threadIdx.x % 32 == 31) of_the_warp = shuffles;
      if (shuffles != of_the_warp) return false;
    }
  }
  return true;
}
