// Sharing work among the threads of XLA's pool.
#ifndef CHAINRAX_THREADS_H_
#define CHAINRAX_THREADS_H_

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace chainrax {

namespace ffi = xla::ffi;

constexpr int64_t kGrain = 1 << 15;  // Elements that are worth a task of their own.

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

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

}  // namespace chainrax

#endif
