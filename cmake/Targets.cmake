# baton_library(NAME FOLDER LIBRARIES...): the static library baton_NAME, from FOLDER's C files but main.c.
function(baton_library name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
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
