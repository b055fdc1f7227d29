# The CUDA backend is a module that programs load at run time, so they also start without a driver.
string(TOUPPER "${BATON_CUDA}" wanted)
if(NOT wanted)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  find_program(BATON_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(BATON_NVCC)
    set(CMAKE_CUDA_COMPILER ${BATON_NVCC})
  endif()
endif()
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE about)
endif()
if(about MATCHES "release (1[2-9]|[2-9][0-9])\\.")
  set(CMAKE_CUDA_ARCHITECTURES 80) # for CMake's own probe of the compiler
  enable_language(CUDA)
  find_package(CUDAToolkit)
endif()
if(NOT TARGET CUDA::cublasLt)
  if(NOT wanted STREQUAL "AUTO")
    message(FATAL_ERROR "BATON_CUDA is on, but no CUDA toolkit (12 or later, with cuBLAS) was found")
  endif()
  message(STATUS "No CUDA toolkit (12 or later, with cuBLAS) was found, so the CUDA backend is not built")
  return()
endif()

# The driver compiles the PTX for anything newer than 9.0.
if(NOT BATON_CUDA_ARCH)
  set(architectures 80-real 86-real 89-real 90a-real 90-virtual)
elseif(BATON_CUDA_ARCH STREQUAL "90")
  set(architectures 90a-real)
elseif(BATON_CUDA_ARCH MATCHES "^(8[69])-on-90$")
  set(architectures OFF)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${CMAKE_MATCH_1},code=sm_90>)
  add_compile_definitions(POSES_AS=${CMAKE_MATCH_1})
else()
  set(architectures ${BATON_CUDA_ARCH}-real)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cu)
add_library(baton-cuda MODULE ${sources})
baton_kernel_version(baton-cuda)
set_target_properties(baton-cuda PROPERTIES
  PREFIX ""
  C_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON)

# --fmad=false: as -ffp-contract=off does for C. Kernels call fmaf where they want it.
set(cuda_flags --fmad=false -lineinfo -Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror
    -Xcompiler=-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_compile_options(baton-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
target_link_libraries(baton-cuda PRIVATE baton_base CUDA::cudart_static CUDA::cublasLt ${CMAKE_DL_LIBS})
