# The launcher of the CUDA kernels. It needs no CUDA toolkit, and is a library of its own,
# so that a CPU never loads it. The kernels are compiled when they are first used.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

add_library(launcher MODULE launch.cc)
# Python looks for it beside the CPU kernel.
set_target_properties(launcher PROPERTIES OUTPUT_NAME chainrax_cuda PREFIX lib SUFFIX .so
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(launcher SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(launcher PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(CHAINRAX_OWN_RUNTIME AND NOT CHAINRAX_SANITIZE)
  target_link_options(launcher PRIVATE ${own_runtime})
endif()
install(TARGETS launcher LIBRARY DESTINATION chainrax/interp/kernel)
