# Language, warnings and output folders for every target.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON) # so that a build folder can be moved
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE BATON_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR}/common ${PROJECT_SOURCE_DIR})

# -ffp-contract=off: a multiply-add that the compiler fuses in one loop and not in its remainder would give
# a row different bits in different batches.
set(c_flags -Wall -Wextra -Werror -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -ffp-contract=off
    -fstack-protector-strong -fno-semantic-interposition -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(BATON_SANITIZE)
  list(APPEND c_flags -g1 -DBATON_SANITIZED -fsanitize=${BATON_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${BATON_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_link_options(LINKER:--as-needed)
