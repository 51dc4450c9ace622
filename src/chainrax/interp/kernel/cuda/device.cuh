// What every kernel starts with, once `Real` is known.
#define CHAINRAX_UNROLL _Pragma("unroll")
#define DEVICE __device__ __forceinline__
#define TABLE __device__ constexpr
#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads)

// N numbers in a row of such packs. They move in the widest words that divide them.
template <class T, int N>
struct alignas(sizeof(T) * N % 16 ? sizeof(T) * (N & -N) : 16) Pack {
  T at[N];
};

template <int N, class T>
DEVICE Pack<T, N> Load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
DEVICE void Store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <int N, class T>
DEVICE void AtomicAdd(T* to, const Pack<T, N>& pack) {
  CHAINRAX_UNROLL
  for (int k = 0; k < N; ++k) atomicAdd(to + k, pack.at[k]);
}

#if __CUDA_ARCH__ >= 900  // Hopper adds two or four floats in one request.
DEVICE void AtomicAdd(float* to, const Pack<float, 2>& x) {
  atomicAdd(reinterpret_cast<float2*>(to), float2{x.at[0], x.at[1]});
}

DEVICE void AtomicAdd(float* to, const Pack<float, 4>& x) {
  atomicAdd(reinterpret_cast<float4*>(to), float4{x.at[0], x.at[1], x.at[2], x.at[3]});
}
#endif

// The sum over N neighbouring threads, in the first of them. The whole warp must call
// it.
template <int N>
DEVICE Real SumOverLanes(Real x, int lane) {
  CHAINRAX_UNROLL
  for (int step = 1; step < N; step *= 2) {
    const Real other = __shfl_down_sync(0xffffffff, x, step);
    if (lane + step < N) x += other;
  }
  return x;
}
