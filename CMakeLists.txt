# Builds the sampler's kernel if it can. If not, chainrax installs without it and runs
# on XLA operations alone.
cmake_minimum_required(VERSION 3.18...3.31)
project(chainrax LANGUAGES NONE)

option(CHAINRAX_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(kernel ${PROJECT_SOURCE_DIR}/src/chainrax/interp/kernel)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler works, so the native sampler is left out.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

execute_process(
  COMMAND ${CMAKE_CXX_COMPILER} -std=c++17 -fsyntax-only -w -DCHAINRAX_ISA=baseline
          -I${jaxlib}/include ${kernel}/handlers.cc ${kernel}/sample.cc
  RESULT_VARIABLE refused)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("int main() {}" CHAINRAX_LINKS)
if(refused OR NOT CHAINRAX_LINKS)
  message(WARNING "The native sampler needs GCC or Clang with C++17, and is left out.")
  return()
endif()

add_compile_options(-fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC would clear each small block with a string instruction, which is slow to start.
  add_compile_options(-fno-tree-loop-distribute-patterns)
endif()
if(CHAINRAX_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  # Optimised, the unrolled loops and their checks take minutes to compile.
  add_compile_options(${sanitizers} -fno-sanitize-recover=all -O0)
  add_link_options(${sanitizers})
endif()

find_package(Threads REQUIRED)
add_library(kernel MODULE ${kernel}/handlers.cc)
set_target_properties(kernel PROPERTIES OUTPUT_NAME chainrax PREFIX lib SUFFIX .so)
target_include_directories(kernel SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(kernel PRIVATE Threads::Threads)

# Python may load an older C++ library than the compiler's, as under conda, so the kernel
# carries a private copy where there is one to link. It speaks only C to XLA.
include(CheckLinkerFlag)
set(own_runtime -static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-Bsymbolic)
# Asking for one of its symbols shows that it can go into a shared library.
check_linker_flag(CXX "${own_runtime};-shared;-Wl,-u,__cxa_throw" CHAINRAX_OWN_RUNTIME)
if(CHAINRAX_OWN_RUNTIME AND NOT CHAINRAX_SANITIZE)
  target_link_options(kernel PRIVATE ${own_runtime})
endif()

function(add_instruction_set name)
  add_library(${name} OBJECT ${kernel}/sample.cc ${kernel}/prefilter.cc)
  target_compile_definitions(${name} PRIVATE CHAINRAX_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(kernel PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
check_cxx_source_compiles("
  #ifndef __x86_64__
  #error
  #endif
  int main() { return __builtin_cpu_supports(\"avx2\"); }" CHAINRAX_X86)
if(CHAINRAX_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  target_sources(avx2 PRIVATE ${kernel}/fused.cc ${kernel}/linear.cc)
  target_compile_definitions(kernel PRIVATE CHAINRAX_X86)
  if(NOT CHAINRAX_SANITIZE)
    # Few of these CPUs lack AVX2, so their baseline is not worth the longer build.
    target_compile_options(baseline PRIVATE -O2)
  endif()
endif()

install(TARGETS kernel LIBRARY DESTINATION chainrax/interp/kernel)
add_subdirectory(${kernel}/cuda)
