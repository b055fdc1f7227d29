cmake_minimum_required(VERSION 3.24)
project(baton VERSION 0.1.0 LANGUAGES C)

option(BATON_TESTS "Build the tests" ON)
set(BATON_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO (if a toolkit is found), ON or OFF")
set(BATON_CUDA_ARCH "" CACHE STRING "One compute capability, such as 90, for a quick build; empty for all")
set(BATON_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(router)
add_subdirectory(prefill)
add_subdirectory(decode)
add_subdirectory(deploy/baton)
include(cmake/Install.cmake)

if(BATON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
