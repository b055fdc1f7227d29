# baton_tests(FOLDER PREFIX LIBRARIES...): one program for each FOLDER/test_NAME.c, called PREFIX_NAME.
# The folder's other C files are linked into each.
function(baton_tests folder prefix)
  file(GLOB programs CONFIGURE_DEPENDS ${folder}/test_*.c)
  file(GLOB support CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER support EXCLUDE REGEX "/test_[^/]*$")
  set(libraries ${ARGN} PkgConfig::cmocka)
  if(support)
    add_library(${prefix}_support STATIC ${support})
    target_link_libraries(${prefix}_support PUBLIC ${libraries})
    set(libraries ${prefix}_support)
  endif()
  foreach(source ${programs})
    string(REGEX REPLACE ".*/test_(.*)\\.c" "${prefix}_\\1" name ${source})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${libraries})
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endforeach()
endfunction()

# Tests run from the project's root, and read their files from tests/data.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# unit/NAME tests the library baton_NAME.
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/unit unit/*)
foreach(name ${folders})
  if(TARGET baton_${name})
    baton_tests(unit/${name} test_${name} baton_${name})
  endif()
endforeach()
baton_tests(kernels test_kernel baton_backend)
baton_tests(simulation test_simulation baton_sim)
include(simulation/PlantedBugs.cmake)

# Takes NCCL's place in the transfer tests on a CPU.
add_library(nccl_standin SHARED nccl/standin.c)
set_target_properties(nccl_standin PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standin)
target_compile_options(nccl_standin PRIVATE -Wno-missing-prototypes)
target_link_libraries(nccl_standin PRIVATE Threads::Threads)
add_dependencies(test_transfer_support nccl_standin)

add_subdirectory(bench)
add_subdirectory(fuzz)
