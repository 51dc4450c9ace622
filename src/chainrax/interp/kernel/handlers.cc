// The entry points for XLA, which cut a call into jobs.
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "decode.h"
#include "isa.h"
#include "lines.h"
#include "threads.h"

namespace chainrax {
namespace {

using Numbers = ffi::Span<const double>;
using Buffer = ffi::AnyBuffer;

// A large result is often fresh memory, and faulting it in by small pages can take as
// long as computing it. NumPy asks for huge pages from the same size on.
void AdviseHugePages([[maybe_unused]] ffi::AnyBuffer buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  if (buffer.size_bytes() < 2 * kHuge) return;
  const auto start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t first = DivideUp(start, kHuge) * kHuge;
  const uintptr_t end = (start + buffer.size_bytes()) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// An array of a batch. Along a batch axis of length 1, it serves every image.
template <class T>
class Batched {
 public:
  Batched() = default;
  Batched(Buffer buffer, Buffer result, int batch)
      : start_(buffer.typed_data<std::remove_const_t<T>>()),
        own_(buffer.dimensions().begin()),
        full_(result.dimensions().begin()),
        batch_(batch) {
    for (size_t k = batch; k < buffer.dimensions().size(); ++k) size *= own_[k];
  }

  T* At(int64_t image, int64_t element = 0) const {
    if (!start_) return nullptr;
    int64_t stride = size;
    for (int k = batch_ - 1; k >= 0; stride *= own_[k], image /= full_[k--]) {
      if (own_[k] > 1) element += image % full_[k] * stride;
    }
    return start_ + element;
  }
  explicit operator bool() const { return start_; }

  int64_t size = 1;  // Of one image's part.

 private:
  T* start_ = nullptr;
  const int64_t *own_ = nullptr, *full_ = nullptr;
  int batch_ = 0;
};

// A gather or a scatter. Its operands come in the order of `Operands` in _core/task.py.
template <class T, class Coordinate>
class Call {
 public:
  Call(Numbers numbers, ffi::RemainingArgs args, ffi::RemainingRets results,
       bool gathers)
      : decoded_(numbers.begin()), plan_(decoded_.plan) {
    const Buffer first = **results.get<Buffer>(0);
    size_t arg = 0, result = 0;
    const auto read = [&](auto& array, bool is_given) {
      if (is_given) array = {*args.get<Buffer>(arg++), first, decoded_.batch};
    };
    const auto write = [&](Batched<T>& array, bool is_wanted) {
      if (!is_wanted) return;
      const Buffer buffer = **results.get<Buffer>(result++);
      AdviseHugePages(buffer);
      array = {buffer, first, decoded_.batch};
    };
    read(coords_, true);
    read(data_, gathers ? plan_.summed.count : plan_.probed.count);
    read(values_, !gathers);
    read(weights_, plan_.has_weights);
    read(fill_, decoded_.has_fill);
    write(gathered_, gathers);
    write(sums_, !gathers && plan_.summed.count);
    write(slopes_, plan_.probed.count);
    for (int k = 0; k < decoded_.batch; ++k) images_ *= first.dimensions()[k];
    points_ = coords_.size / plan_.columns;
  }

  void Run(ffi::ThreadPool& pool) const { sums_ ? ByBands(pool) : ByPoints(pool); }

 private:
  void ByPoints(ffi::ThreadPool& pool) const {
    const int64_t run = DivideUp(32, Heft()) * kBlock;
    const int64_t runs = DivideUp(points_, run);
    ParallelFor(pool, images_ * runs, Cost(std::min(points_, run)), [&](int64_t item) {
      const int64_t first = item % runs * run;
      const auto job = JobOf(item / runs, first, std::min(run, points_ - first));
      CHAINRAX_BEST(Sample(plan_, job));
    });
  }

  // Threads own whole images, or bands of one. So each pixel sums its points in one
  // fixed order, and no thread needs a copy of the sums.
  void ByBands(ffi::ThreadPool& pool) const {
    const Axis<T>&axis = plan_.axes[plan_.band_axis], &slices = plan_.axes[kSlice];
    const int64_t threads = std::max<int64_t>(pool.num_threads(), 1),
                  cost = Cost(points_);
    const int64_t bands = std::min(
        {DivideUp(threads, images_), DivideUp(axis.size, 8), 1 + cost / kGrain / 4});
    ParallelFor(pool, images_ * bands, cost + plan_.elements / 4, [&](int64_t item) {
      auto job = JobOf(item / bands, 0, points_);
      job.band_begin = axis.size * (item % bands) / bands;
      job.band_end = axis.size * (item % bands + 1) / bands;
      for (int slice = 0; slice < slices.size; ++slice) {
        T* const start =
            job.sums + slice * slices.stride + job.band_begin * axis.stride;
        std::memset(start, 0,
                    sizeof(T) * (job.band_end - job.band_begin) * axis.stride);
      }
      CHAINRAX_BEST(Sample(plan_, job));
    });
  }

  Job<T, Coordinate> JobOf(int64_t image, int64_t first, int64_t count) const {
    return {count,
            coords_.At(image, first * plan_.columns),
            data_.At(image),
            weights_.At(image, first * plan_.summed.count),
            fill_.At(image),
            values_.At(image, first * plan_.channels),
            gathered_.At(image, first * plan_.channels),
            sums_.At(image),
            slopes_.At(image, first * plan_.probed.count),
            0,
            plan_.axes[plan_.band_axis].size};
  }

  // How many cubic windows of an image one window is worth.
  int64_t Heft() const {
    const Axis<T>* axes = plan_.axes;
    const int64_t sheet = axes[kPlane].span * axes[kRow].span * axes[kTap].span;
    return DivideUp(plan_.sheets * sheet, 16);
  }

  int64_t Cost(int64_t points) const { return points * (plan_.channels + 3) * Heft(); }

  const Decoded<T> decoded_;
  const Plan<T>& plan_;
  Batched<const Coordinate> coords_;
  Batched<const T> data_, values_, weights_, fill_;
  Batched<T> gathered_, sums_, slopes_;
  int64_t images_ = 1, points_;
};

ffi::Error WrongType() {
  return ffi::Error::InvalidArgument("chainrax's kernel takes float32 or float64");
}

template <bool Gathers>
ffi::Error SampleCall(ffi::ThreadPool pool, Numbers plan, ffi::RemainingArgs args,
                      ffi::RemainingRets results) {
  if (args.empty() || results.empty()) return WrongType();
  const auto run = [&](auto real, auto coordinate) {
    using Typed = Call<decltype(real), decltype(coordinate)>;
    std::make_unique<Typed>(plan, args, results, Gathers)->Run(pool);
    return ffi::Error::Success();
  };
  const auto real = (*results.get<Buffer>(0))->element_type();
  const auto coordinate = args.get<Buffer>(0)->element_type();
  if (real == ffi::F32 && coordinate == ffi::F32) return run(float{}, float{});
  if (real == ffi::F32 && coordinate == ffi::F64) return run(float{}, double{});
  if (real == ffi::F64 && coordinate == ffi::F64) return run(double{}, double{});
  return WrongType();
}

ffi::Error PrefilterCall(ffi::ThreadPool pool, Numbers plan, Buffer data,
                         ffi::Result<Buffer> result) {
  AdviseHugePages(*result);
  const auto run = [&](auto real) {
    Prefilter(pool, plan, data, result->typed_data<decltype(real)>());
    return ffi::Error::Success();
  };
  if (data.element_type() == ffi::F32) return run(float{});
  if (data.element_type() == ffi::F64) return run(double{});
  return WrongType();
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Numbers>("plan"); }

}  // namespace
}  // namespace chainrax

using namespace chainrax;

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(chainrax_value, SampleCall<true>,
                              Binding().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(chainrax_pullback, SampleCall<false>,
                              Binding().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(chainrax_prefilter, PrefilterCall,
                              Binding().Arg<Buffer>().Ret<Buffer>());

extern "C" const char* chainrax_isa() { return UsesAvx2() ? "avx2" : "baseline"; }
extern "C" int chainrax_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int chainrax_ffi_minor() { return XLA_FFI_API_MINOR; }
#pragma GCC visibility pop
