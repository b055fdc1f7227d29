# baton_library(NAME FOLDERS LIBRARIES...): the static library baton_NAME, from the FOLDERS' C files but main.c.
function(baton_library name folders)
  list(TRANSFORM folders APPEND /*.c)
  file(GLOB sources CONFIGURE_DEPENDS ${folders})
  list(FILTER sources EXCLUDE REGEX "/main\\.c$")
  add_library(baton_${name} STATIC ${sources})
  target_link_libraries(baton_${name} PUBLIC ${ARGN})
endfunction()

# baton_program(NAME MAIN LIBRARIES...). The CUDA module takes logging from the program that loads it.
function(baton_program name main)
  add_executable(${name} ${main})
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
endfunction()
