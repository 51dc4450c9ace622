// Choosing the build of the vectorised code that suits this CPU.
#ifndef CHAINRAX_ISA_H_
#define CHAINRAX_ISA_H_

#include <cstdlib>
#include <cstring>

namespace chainrax {

#ifdef CHAINRAX_X86
inline bool UsesAvx2() {
  static const bool uses = [] {
    const char* wish = std::getenv("CHAINRAX_ISA");
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           !(wish && std::strcmp(wish, "baseline") == 0);
  }();
  return uses;
}
#define CHAINRAX_BEST(call) (UsesAvx2() ? avx2::call : baseline::call)
#else
inline bool UsesAvx2() { return false; }
#define CHAINRAX_BEST(call) baseline::call
#endif

}  // namespace chainrax

#endif
