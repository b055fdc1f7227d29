baton_library(cpu . baton_base)
baton_kernel_version(baton_cpu)

# Sanitizers would make whole clusters crawl, and check the same source in the plain set. So would clang, which keeps
# a tile's sums in memory.
function(compile_unsanitized source flags)
  find_program(BATON_GCC gcc REQUIRED)
  add_custom_command(
    OUTPUT ${source}.o
    COMMAND ${BATON_GCC} -std=gnu17 -O2 -fPIC -D_GNU_SOURCE -I${PROJECT_SOURCE_DIR}/common ${c_flags} ${flags}
            -fno-sanitize=all -MD -MF ${source}.d -o ${source}.o -c ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source}
    DEPFILE ${source}.d)
  set_source_files_properties(${source} PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(baton_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
endfunction()

# Only these two files may use wider instructions, and they run only where the processor has them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
  foreach(name avx2 avx512)
    if(BATON_SANITIZE)
      compile_unsanitized(kernels_${name}.c "${${name}_flags}")
    else()
      set_source_files_properties(kernels_${name}.c PROPERTIES COMPILE_OPTIONS "${${name}_flags}")
    endif()
  endforeach()
endif()
