// A stand-in for NVIDIA's driver, and for what XLA does around a handler on a GPU.
//
// Its "machine code" is a shared library that was built with host.h. It refuses what a
// card would refuse, and keeps each array in memory of its own, for AddressSanitizer.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"
#include "xla/ffi/api/c_api.h"

struct CUkern_st {
  bool (*run_grid)(unsigned blocks, unsigned threads, void** arguments);
  bool is_on_the_card;
};

namespace {

constexpr CUresult kInvalidValue{1}, kInvalidImage{200}, kNotFound{500}, kFailed{719};
constexpr int kMostBuffers = 8;
const CUstream kStream = reinterpret_cast<CUstream>(0x57);
pthread_mutex_t card = PTHREAD_MUTEX_INITIALIZER;

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = kStream;
  return nullptr;
}

size_t SizeOf(const XLA_FFI_Buffer& buffer) {
  size_t size = buffer.dtype == XLA_FFI_DataType_F64 ? 8 : 4;
  for (int k = 0; k < buffer.rank; ++k) size *= buffer.dims[k];
  return size;
}

}  // namespace

extern "C" {

// The tests set and read these.
XLA_FFI_Handler *initialize, *execute;
int loads, launches, misalignment;

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == kInvalidImage ? "CUDA_ERROR_INVALID_IMAGE" : nullptr;
  return *name ? CUDA_SUCCESS : kInvalidValue;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**,
                           unsigned jit_count, CUlibraryOption*, void**,
                           unsigned count) {
  if (jit_count || count) return kInvalidValue;
  // The library comes after its size.
  const size_t* const size = static_cast<const size_t*>(code);
  const int file =
      memfd_create("kernel", 0);  // It stays open, so no name is used twice.
  if (write(file, size + 1, *size) != ssize_t(*size)) return kInvalidImage;
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  *library = static_cast<CUlibrary>(dlopen(path, RTLD_NOW));
  ++loads;
  return *library ? CUDA_SUCCESS : kInvalidImage;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  if (!dlsym(library, name)) return kNotFound;
  *kernel = static_cast<CUkernel>(calloc(1, sizeof(CUkern_st)));
  *reinterpret_cast<void**>(&(*kernel)->run_grid) = dlsym(library, "run_grid");
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  kernel->is_on_the_card = true;
  *function = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count,
                          CUstream stream) {
  if (stream != kStream) return kInvalidValue;
  for (size_t k = 0; k < count; ++k) reinterpret_cast<unsigned*>(to)[k] = word;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
  const auto kernel = reinterpret_cast<CUkernel>(function);
  const bool is_flat =
      blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1;
  if (!is_flat || !blocks_x || shared_bytes || extra || stream != kStream ||
      !kernel->is_on_the_card) {
    return kInvalidValue;
  }
  ++launches;
  return kernel->run_grid(blocks_x, threads_x, arguments) ? CUDA_SUCCESS : kFailed;
}

// A handler for XLA's CPU back end, which has no streams and no stage of initializing.
XLA_FFI_Error* as_on_a_gpu(XLA_FFI_CallFrame* given) {
  if (given->extension_start &&
      given->extension_start->type == XLA_FFI_Extension_Metadata) {
    return execute(given);
  }
  // A newer jaxlib has a longer table.
  auto* const api = static_cast<XLA_FFI_Api*>(malloc(given->api->struct_size));
  memcpy(api, given->api, given->api->struct_size);
  api->XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame frame = *given;
  frame.api = api;

  XLA_FFI_Buffer* buffers[kMostBuffers];
  void* on_host[kMostBuffers];
  const int operands = frame.args.size, count = operands + frame.rets.size;
  for (int k = 0; k < count; ++k) {
    XLA_FFI_Buffer& buffer =
        *(buffers[k] = static_cast<XLA_FFI_Buffer*>(
              k < operands ? frame.args.args[k] : frame.rets.rets[k - operands]));
    on_host[k] = buffer.data;
    buffer.data =
        static_cast<char*>(malloc(SizeOf(buffer) + misalignment)) + misalignment;
    if (k < operands) {
      memcpy(buffer.data, on_host[k], SizeOf(buffer));
    } else {
      memset(buffer.data, 0x7e, SizeOf(buffer));  // Huge numbers, to show any gap.
    }
  }

  pthread_mutex_lock(&card);
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error* error = initialize(&frame);
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (!error) error = execute(&frame);
  pthread_mutex_unlock(&card);

  for (int k = count; k--;) {
    if (k >= operands) memcpy(on_host[k], buffers[k]->data, SizeOf(*buffers[k]));
    free(static_cast<char*>(buffers[k]->data) - misalignment);
    buffers[k]->data = on_host[k];
  }
  free(api);
  return error;
}
}
