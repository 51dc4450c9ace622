// The entry points for XLA: decoding a call, and sharing its work among threads.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace chainrax {
namespace {

using Numbers = ffi::Span<const double>;

constexpr int64_t kGrain = 1 << 15;  // Elements that are worth a task of their own.

bool UsesAvx2() {
#ifdef CHAINRAX_HAS_AVX2
  static const bool uses = [] {
    const char* wish = std::getenv("CHAINRAX_ISA");
    return !(wish && std::strcmp(wish, "baseline") == 0) &&
           __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  return uses;
#else
  return false;
#endif
}

#ifdef CHAINRAX_HAS_AVX2
#define CHAINRAX_BEST(call) (UsesAvx2() ? avx2::call : baseline::call)
#else
#define CHAINRAX_BEST(call) baseline::call
#endif

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Runs body(0) to body(count - 1), where each handles about `cost` elements. The caller
// takes part and waits only for work that has begun, so a busy pool cannot deadlock.
template <class Body>
void ParallelFor(ffi::ThreadPool& pool, int64_t count, int64_t cost, const Body& body) {
  const int64_t batch = DivideUp(kGrain, std::max<int64_t>(cost, 1));
  const int64_t tasks = DivideUp(count, batch);
  struct Progress {
    std::atomic<int64_t> next{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  const auto work = [progress, tasks, batch, count, body = &body] {
    for (int64_t task; (task = progress->next++) < tasks; ++progress->done) {
      const int64_t end = std::min(count, (task + 1) * batch);
      for (int64_t item = task * batch; item < end; ++item) (*body)(item);
    }
  };
  for (int64_t helper = std::min(tasks, pool.num_threads()); helper > 1; --helper) {
    pool.Schedule([work] { work(); });
  }
  work();
  while (progress->done < tasks) std::this_thread::yield();
}

// The layout is that of `_encode` in _native.py.
template <class T>
Plan<T> Decode(Numbers numbers, ffi::AnyBuffer data) {
  const double* next = numbers.begin();
  Plan<T> plan;
  plan.channels = data.dimensions().back();
  for (int* field : {&plan.rank, &plan.width, &plan.slabs, &plan.reverse})
    *field = *next++;
  for (int k = 0; k < plan.rank; ++k) {
    Axis<T>& a = plan.axes[k];
    for (int* field : {&a.size, &a.lead, &a.low, &a.high, &a.first_inner, &a.last_inner,
                       &a.extrapolation}) {
      *field = *next++;
    }
    for (bool* field : {&a.rounds, &a.wraps, &a.still}) *field = *next++;
    for (T* field : {&a.lower, &a.upper, &a.shift, &a.scale, &a.offset})
      *field = *next++;
    const int pieces = *next++;
    for (int piece = 0; piece < pieces; ++piece) {
      for (int tap = 0; tap < plan.width; ++tap, next += plan.width) {
        std::copy_n(next, plan.width, a.table[piece][tap]);
      }
    }
  }
  return plan;
}

// A batch of images with their points, cut into jobs.
template <class T>
class Batch {
 public:
  Batch(Numbers numbers, ffi::AnyBuffer data, ffi::AnyBuffer coords)
      : plan(Decode<T>(numbers, data)),
        columns(coords.dimensions().back()),
        data_(data.typed_data<T>()),
        coords_(coords.typed_data<T>()) {
    pixels = int64_t{plan.channels} * std::max(plan.slabs, 1);
    for (int k = 0; k < plan.rank; ++k) pixels *= plan.axes[k].size;
    images = pixels ? data.element_count() / pixels : 0;
    points = images ? coords.element_count() / columns / images : 0;
  }

  // `finish` adds the outputs to a job, given its image and its first point overall.
  template <class Finish>
  void Run(int64_t image, int64_t first, int64_t count, const Finish& finish) const {
    const int64_t point = image * points + first;
    Job<T> job = {};
    job.data = data_ + image * pixels;
    job.coords = coords_ + point * columns;
    job.points = count;
    job.end_row = plan.axes[0].size;
    finish(job, image, point);
    CHAINRAX_BEST(Sample(plan, job));
  }

  template <class Finish>
  void RunByPoints(ffi::ThreadPool& pool, const Finish& finish) const {
    constexpr int64_t kRun = 16 * kBlock;
    const int64_t runs = DivideUp(points, kRun);
    ParallelFor(pool, images * runs, Cost(std::min(points, kRun)), [&](int64_t item) {
      const int64_t first = item % runs * kRun;
      Run(item / runs, first, std::min(kRun, points - first), finish);
    });
  }

  int64_t Cost(int64_t count) const { return count * (plan.channels + 3); }

  const Plan<T> plan;
  const int64_t columns;
  int64_t images, pixels, points;

 private:
  const T* data_;
  const T* coords_;
};

template <class T>
void Value(ffi::ThreadPool& pool, const Batch<T>& batch, const T* fill, T* values) {
  batch.RunByPoints(pool, [&](Job<T>& job, int64_t image, int64_t point) {
    job.fill = fill[image];
    job.values = values + point * batch.plan.channels;
  });
}

// Threads own whole images, or bands of one. So each pixel sums its points in one fixed
// order, and no thread needs a copy of the gradient.
template <class T>
void Pullback(ffi::ThreadPool& pool, const Batch<T>& batch, const T* cotangents,
              T* d_data, T* d_coords) {
  const auto for_coords = [&](Job<T>& job, int64_t, int64_t point) {
    job.cotangents = cotangents + point * batch.plan.channels;
    job.d_coords = d_coords ? d_coords + point * batch.columns : nullptr;
  };
  if (!d_data) return batch.RunByPoints(pool, for_coords);

  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  const int64_t rows = batch.plan.axes[0].size, cost = batch.Cost(batch.points);
  int64_t bands = 1;
  if (batch.images && batch.images < threads) {
    bands = std::min(
        {DivideUp(threads, batch.images), DivideUp(rows, 8), 1 + cost / kGrain / 4});
  }
  if (bands > 1 && d_coords) batch.RunByPoints(pool, for_coords);
  ParallelFor(pool, batch.images * bands, cost + batch.pixels / 4, [&](int64_t item) {
    batch.Run(
        item / bands, 0, batch.points, [&](Job<T>& job, int64_t image, int64_t point) {
          for_coords(job, image, point);
          if (bands > 1) job.d_coords = nullptr;
          job.d_data = d_data + image * batch.pixels;
          job.first_row = rows * (item % bands) / bands;
          job.end_row = rows * (item % bands + 1) / bands;
          const int64_t slabs = std::max(batch.plan.slabs, 1),
                        row = batch.pixels / slabs / rows;
          for (int64_t slab = 0; slab < slabs; ++slab) {
            T* start = job.d_data + slab * rows * row;
            std::fill(start + job.first_row * row, start + job.end_row * row, T{0});
          }
        });
  });
}

// The layout is that of `prefilter` in _native.py.
template <class T>
void Prefilter(ffi::ThreadPool& pool, Numbers numbers, ffi::AnyBuffer input, T* data) {
  if (input.element_count() == 0) return;
  if (data != input.untyped_data())
    std::memcpy(data, input.untyped_data(), input.size_bytes());
  const auto dims = input.dimensions();
  const size_t axis = dims.size() - size_t(numbers[0]);
  const std::vector<T> factors(numbers.begin() + 5, numbers.end());
  const Filter<T> filter = {dims[axis],
                            int64_t(numbers[1]),
                            int(numbers[2]),
                            T(numbers[3]),
                            T(numbers[4]),
                            factors.data(),
                            factors.data() + factors.size() / 2};
  int64_t inner = 1;
  for (size_t k = axis + 1; k < dims.size(); ++k) inner *= dims[k];
  const int64_t slab = filter.size * inner, outer = input.element_count() / slab;

  const bool is_wide = inner >= 8;
  const int64_t lanes = is_wide ? kMaxLanes : filter.size > 128 ? 8 : 16;
  const int64_t groups = DivideUp(is_wide ? inner : outer, lanes);
  const int64_t cost = filter.size * (is_wide ? std::min(inner, lanes) : lanes * inner);
  ParallelFor(pool, is_wide ? outer * groups : groups, cost, [&](int64_t item) {
    const int64_t first = item % groups * lanes;
    const int count = std::min(lanes, (is_wide ? inner : outer) - first);
    if (is_wide) {
      const Lines<T> lines = {data + item / groups * slab + first, inner, 1, count};
      return CHAINRAX_BEST(Solve(filter, lines));
    }
    for (int64_t channel = 0; channel < inner; ++channel) {
      const Lines<T> lines = {data + first * slab + channel, inner, slab, count};
      CHAINRAX_BEST(Solve(filter, lines));
    }
  });
}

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

template <class Body>
ffi::Error WithType(ffi::AnyBuffer buffer, const Body& body) {
  if (buffer.element_type() == ffi::F32) {
    body(float{});
  } else if (buffer.element_type() == ffi::F64) {
    body(double{});
  } else {
    return ffi::Error::InvalidArgument("chainrax's kernel takes float32 or float64");
  }
  return ffi::Error::Success();
}

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

ffi::Error ValueCall(ffi::ThreadPool pool, Numbers plan, Buffer data, Buffer coords,
                     Buffer fill, Result values) {
  AdviseHugePages(*values);
  return WithType(data, [&](auto zero) {
    using T = decltype(zero);
    Value(pool, Batch<T>(plan, data, coords), fill.typed_data<T>(),
          values->typed_data<T>());
  });
}

// A gradient that is not wanted has an empty buffer.
ffi::Error PullbackCall(ffi::ThreadPool pool, Numbers plan, Buffer data, Buffer coords,
                        Buffer cotangents, Result d_data, Result d_coords) {
  AdviseHugePages(*d_data);
  AdviseHugePages(*d_coords);
  return WithType(data, [&](auto zero) {
    using T = decltype(zero);
    const auto wanted = [](Result& r) {
      return r->element_count() ? r->typed_data<T>() : nullptr;
    };
    if (!wanted(d_data) && !wanted(d_coords)) return;
    Pullback(pool, Batch<T>(plan, data, coords), cotangents.typed_data<T>(),
             wanted(d_data), wanted(d_coords));
  });
}

ffi::Error PrefilterCall(ffi::ThreadPool pool, Numbers plan, Buffer data,
                         Result result) {
  return WithType(data, [&](auto zero) {
    Prefilter(pool, plan, data, result->typed_data<decltype(zero)>());
  });
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Numbers>("plan"); }

}  // namespace
}  // namespace chainrax

using namespace chainrax;

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    chainrax_value, ValueCall,
    Binding().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    chainrax_pullback, PullbackCall,
    Binding().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(chainrax_prefilter, PrefilterCall,
                              Binding().Arg<Buffer>().Ret<Buffer>());

extern "C" const char* chainrax_isa() { return UsesAvx2() ? "avx2" : "baseline"; }
extern "C" int chainrax_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int chainrax_ffi_minor() { return XLA_FFI_API_MINOR; }
#pragma GCC visibility pop
