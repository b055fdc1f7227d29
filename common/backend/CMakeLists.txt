add_subdirectory(cpu)
baton_library(backend . baton_cpu ${CMAKE_DL_LIBS})
add_subdirectory(cuda)
