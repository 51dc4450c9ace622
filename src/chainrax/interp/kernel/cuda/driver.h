// The part of NVIDIA's driver that the launcher calls, so that it builds without a
// toolkit. A test includes cuda.h first, which makes any difference a compile error.
#ifndef CHAINRAX_CUDA_DRIVER_H_
#define CHAINRAX_CUDA_DRIVER_H_

#include <cstddef>

#ifndef CUDA_VERSION
enum CUresult : unsigned { CUDA_SUCCESS = 0 };
enum CUjit_option : unsigned;
enum CUlibraryOption : unsigned;
#endif
static_assert(sizeof(CUresult) == sizeof(unsigned) && CUDA_SUCCESS == 0);

using CUdeviceptr = unsigned long long;
using CUfunction = struct CUfunc_st*;
using CUkernel = struct CUkern_st*;
using CUlibrary = struct CUlib_st*;
using CUstream = struct CUstream_st*;

extern "C" {
CUresult cuGetErrorName(CUresult error, const char** name);
CUresult cuLibraryLoadData(CUlibrary* library, const void* code,
                           CUjit_option* jit_options, void** jit_values,
                           unsigned jit_count, CUlibraryOption* options, void** values,
                           unsigned count);
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name);
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel);
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream);
CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra);
}

#define CHAINRAX_DRIVER_FUNCTIONS(X) \
  X(cuGetErrorName)                  \
  X(cuLibraryLoadData)               \
  X(cuLibraryGetKernel)              \
  X(cuKernelGetFunction)             \
  X(cuMemsetD32Async)                \
  X(cuLaunchKernel)

#endif
