# A backend's kernel version is a digest of the sources that decide its bits, so nobody has to remember to raise it.
# The list errs on the wide side: a needless change only keeps two releases' workers apart.
if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${LIST} sources)
  string(STRIP "${sources}" sources)
  foreach(source ${sources})
    file(SHA256 ${source} digest)
    string(APPEND digests ${digest})
  endforeach()
  string(SHA256 version "${digests}")
  string(SUBSTRING ${version} 0 8 version)
  file(WRITE ${HEADER} "#define KERNEL_VERSION \"${version}\"\n")
  return()
endif()

# baton_kernel_version(TARGET): writes "kernel_version.h" for the backend in the current folder.
function(baton_kernel_version target)
  set(shared cmake/Settings.cmake common/backend/*.[ch] decode/*.[ch])
  set(folders base checkpoint engine grammar group model vision)
  list(TRANSFORM shared PREPEND ${PROJECT_SOURCE_DIR}/)
  list(TRANSFORM folders REPLACE ".+" "${PROJECT_SOURCE_DIR}/common/\\0/*.[ch]")
  file(GLOB sources CONFIGURE_DEPENDS ${shared})
  file(GLOB_RECURSE more CONFIGURE_DEPENDS ${folders} *.[ch] *.cu *.cuh CMakeLists.txt)
  list(APPEND sources ${more})

  set(list ${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.txt)
  file(CONFIGURE OUTPUT ${list} CONTENT "${sources}" @ONLY)
  add_custom_command(
    OUTPUT kernel_version.h
    COMMAND ${CMAKE_COMMAND} -DLIST=${list} -DHEADER=kernel_version.h -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${list} ${sources})
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/kernel_version.h)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
