// Launches a CUDA kernel on XLA's stream. The kernel's machine code and the shape of
// its grid are attributes of the call, which `Kernel` in _backends/cuda/source.py
// describes. XLA has made the card's context current before it calls a handler.
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Bytes = ffi::Span<const uint8_t>;

// The kernels read and write this many bytes at once.
constexpr uintptr_t kAlignment = 16;

struct Driver {
#define MEMBER(name) decltype(&::name) name = nullptr;
  CHAINRAX_DRIVER_FUNCTIONS(MEMBER)
#undef MEMBER
  std::string obstacle = "the NVIDIA driver has not been opened";
};

struct Loaded {
  // The driver may read this as late as the kernel's first use on each card.
  std::vector<uint8_t> code;
  CUkernel kernel = nullptr;
};

// None of these is ever destroyed, because XLA's threads may outlive static objects.
Driver& driver = *new Driver;
auto& by_digest = *new std::map<std::string, Loaded>;
std::mutex& by_digest_mutex = *new std::mutex;

Driver OpenDriver(const char* path) {
  Driver opened;
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    opened.obstacle = std::string("the NVIDIA driver is missing (") + dlerror() + ")";
    return opened;
  }
  opened.obstacle.clear();
#define FIND(name)                                                              \
  opened.name = reinterpret_cast<decltype(opened.name)>(dlsym(library, #name)); \
  if (!opened.name)                                                             \
    opened.obstacle = "the NVIDIA driver is too old (it lacks " #name ")";
  CHAINRAX_DRIVER_FUNCTIONS(FIND)
#undef FIND
  return opened;
}

ffi::Error Refusal(const std::string& reason) {
  return ffi::Error::Internal("chainrax: backend=\"native\" cannot run on this GPU: " +
                              reason + ". Use backend=\"auto\".");
}

ffi::Error Failure(const std::string& function, CUresult result) {
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  return Refusal(function + " gave " + (name ? name : std::to_string(result)));
}

#define CALL(name, ...) \
  if (CUresult result = driver.name(__VA_ARGS__)) return Failure(#name, result)

// A library belongs to no context, so one serves every card until the process ends.
ffi::Error FindKernel(std::string_view digest, Bytes code, CUkernel& kernel) {
  if (!driver.obstacle.empty()) return Refusal(driver.obstacle);
  const std::lock_guard lock(by_digest_mutex);
  Loaded& loaded = by_digest[std::string(digest)];
  if (!loaded.kernel) {
    loaded.code.assign(code.begin(), code.end());
    CUlibrary library;
    CALL(cuLibraryLoadData, &library, loaded.code.data(), nullptr, nullptr, 0, nullptr,
         nullptr, 0);
    CALL(cuLibraryGetKernel, &kernel, library, "run");
    loaded.kernel = kernel;
  }
  kernel = loaded.kernel;
  return ffi::Error::Success();
}

// Loading code onto a card can wait until the card is idle. Within a program whose
// cards wait for each other that would never end, so it is done before the start.
ffi::Error Initialize(ffi::Dictionary attributes) {
  auto digest = attributes.get<std::string_view>("digest");
  auto code = attributes.get<Bytes>("code");
  if (!digest.has_value() || !code.has_value()) return Refusal("the call has no code");
  CUkernel kernel;
  if (auto error = FindKernel(*digest, *code, kernel); error.failure()) return error;
  CUfunction function;
  CALL(cuKernelGetFunction, &function, kernel);
  return ffi::Error::Success();
}

ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, std::string_view digest, Bytes code,
                   ffi::Span<const int64_t> parameters, int64_t batch,
                   ffi::Span<const int64_t> items_per_image, int64_t items_per_group,
                   int64_t blocks_per_group, int64_t threads, bool clears) {
  CUkernel kernel;
  if (auto error = FindKernel(digest, code, kernel); error.failure()) return error;

  std::vector<void*> buffers;
  for (size_t k = 0; k < operands.size(); ++k) {
    buffers.push_back(operands.get<ffi::AnyBuffer>(k)->untyped_data());
  }
  for (size_t k = 0; k < results.size(); ++k) {
    buffers.push_back((*results.get<ffi::AnyBuffer>(k))->untyped_data());
  }
  for (void* buffer : buffers) {
    // A misaligned access would end every later call on this card too.
    if (reinterpret_cast<uintptr_t>(buffer) % kAlignment) {
      return Refusal("an array does not start at a multiple of 16 bytes");
    }
  }

  // The images are counted here, because XLA may have divided them among devices.
  const ffi::AnyBuffer first = **results.get<ffi::AnyBuffer>(0);
  long long images = 1;
  for (int64_t k = 0; k < batch; ++k) images *= first.dimensions()[k];

  int pass = 0;
  void* absent = nullptr;
  std::vector<void*> arguments = {&images, &pass};
  for (int64_t k : parameters) arguments.push_back(k < 0 ? &absent : &buffers[k]);
  if (clears) {
    CALL(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(first.untyped_data()), 0,
         first.size_bytes() / 4, stream);
  }
  for (int64_t items : items_per_image) {
    const int64_t groups = (images * items + items_per_group - 1) / items_per_group;
    const int64_t blocks = groups * blocks_per_group;
    if (blocks > INT32_MAX) return Refusal("one launch cannot take so many points");
    // The driver takes a kernel in place of a function, and finds the card by the
    // stream. It copies the arguments before it returns.
    CALL(cuLaunchKernel, reinterpret_cast<CUfunction>(kernel), blocks, 1, 1, threads, 1,
         1, 0, stream, arguments.data(), nullptr);
    ++pass;
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
// Says why the driver at `path` cannot be used, or "". No kernel may run meanwhile.
extern "C" const char* chainrax_cuda_open(const char* path) {
  driver = OpenDriver(path);
  return driver.obstacle.c_str();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    chainrax_cuda_initialize, Initialize,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(chainrax_cuda_execute, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<CUstream>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("digest")
                                  .Attr<Bytes>("code")
                                  .Attr<ffi::Span<const int64_t>>("parameters")
                                  .Attr<int64_t>("batch")
                                  .Attr<ffi::Span<const int64_t>>("items_per_image")
                                  .Attr<int64_t>("items_per_group")
                                  .Attr<int64_t>("blocks_per_group")
                                  .Attr<int64_t>("threads")
                                  .Attr<bool>("clears"));
#pragma GCC visibility pop
