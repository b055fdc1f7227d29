baton_library(cpu . baton_base)
baton_kernel_version(baton_cpu)

# Only these two files may use wider instructions, and they run only where the processor has them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(kernels_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(kernels_avx512.c PROPERTIES
    COMPILE_OPTIONS "-mfma;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512bf16")
  # Sanitizers would make whole clusters crawl. They check the same source in the plain set.
  if(BATON_SANITIZE)
    set_property(SOURCE kernels_avx2.c kernels_avx512.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
  endif()
endif()
