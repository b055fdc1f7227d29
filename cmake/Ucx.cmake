# The target `ucx`. Distributions' builds have no CUDA module, and older ones abort a process when its peer dies. So
# unless BATON_UCX names another, the pinned one is unpacked into lib/baton/ucx, and is installed from there.
function(baton_fetch_ucx pin prefix)
  set(scratch ${PROJECT_BINARY_DIR}/ucx-wheel)
  file(REMOVE_RECURSE ${scratch} ${prefix})
  execute_process(COMMAND pip3 download --quiet --no-deps --only-binary :all: --require-hashes -r ${pin} -d ${scratch}
                  RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip3 could not download the UCX of ${pin}: ${failed}. Without a package index, put that "
                        "wheel in the folder PIP_FIND_LINKS, or name an installed UCX with -DBATON_UCX=PREFIX.")
  endif()
  file(GLOB wheel ${scratch}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${scratch} PATTERNS *.h *.so.0 */ucx.conf */LICENSE)
  file(GLOB licence ${scratch}/*.dist-info/licenses/LICENSE)
  file(COPY ${scratch}/libucx/include ${licence} DESTINATION ${prefix})
  file(MAKE_DIRECTORY ${prefix}/lib/ucx)
  foreach(library libucm libucp libucs libuct ucx/libuct_cma ucx/libuct_cuda)
    execute_process(COMMAND ${CMAKE_STRIP} -o ${prefix}/lib/${library}.so.0 ${scratch}/libucx/lib/${library}.so.0
                    COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  # UCX reads these as it is loaded, before a program could set them. Hooking memory calls takes 0.4 s, and serves
  # only RDMA, which this build lacks.
  file(READ ${scratch}/libucx/etc/ucx/ucx.conf tuning)
  file(WRITE ${prefix}/etc/ucx/ucx.conf "UCX_MEM_EVENTS=n\nUCX_MEMTYPE_CACHE=n\n\n${tuning}")
  file(REMOVE_RECURSE ${scratch})
endfunction()

if(BATON_UCX)
  set(ucx_prefix ${BATON_UCX})
else()
  set(ucx_prefix ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/baton/ucx)
  set(ucx_pin ${CMAKE_CURRENT_LIST_DIR}/ucx-wheel.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ucx_pin})
  file(SHA256 ${ucx_pin} ucx_pin_digest)
  file(SHA256 ${CMAKE_CURRENT_LIST_FILE} ucx_recipe_digest)
  set(ucx_stamp ${ucx_prefix}/fetched-${ucx_pin_digest}-${ucx_recipe_digest})
  if(NOT EXISTS ${ucx_stamp})
    baton_fetch_ucx(${ucx_pin} ${ucx_prefix})
    file(TOUCH ${ucx_stamp})
  endif()
endif()

add_library(ucx INTERFACE IMPORTED)
target_include_directories(ucx INTERFACE ${ucx_prefix}/include)
target_link_libraries(ucx INTERFACE ${ucx_prefix}/lib/libucp.so.0 ${ucx_prefix}/lib/libucs.so.0 ${CMAKE_DL_LIBS})
