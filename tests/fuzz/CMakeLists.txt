# One program, fuzz_NAME, for each folder here. They need clang and -DBATON_SANITIZE=address[,...]; other builds only
# say how their files compile, for clang-tidy.
set(can_fuzz OFF)
if(CMAKE_C_COMPILER_ID STREQUAL Clang AND BATON_SANITIZE MATCHES address)
  set(can_fuzz ON)
  # Only code that reads input is traced. Tracing the kernels would slow every cluster test of this build.
  foreach(name base checkpoint families tokenizer grammar rpc kv image transfer engine schedule worker prefill decode
               template text parse http index cluster api dialects)
    target_compile_options(baton_${name} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
else()
  set_directory_properties(PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

add_library(fuzz_support OBJECT fuzz.c mutate_json.c)
target_link_libraries(fuzz_support PUBLIC baton_base PkgConfig::cmocka)

function(baton_fuzzer name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.c)
  add_executable(fuzz_${name} ${sources})
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support ${ARGN})
  if(can_fuzz)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endif()
endfunction()

baton_fuzzer(checkpoint baton_families)
baton_fuzzer(images baton_dialects)
baton_fuzzer(requests baton_dialects baton_http)
baton_fuzzer(schemas test_grammar_support)
baton_fuzzer(templates baton_template)
baton_fuzzer(tokenizer baton_tokenizer)
baton_fuzzer(tool_calls baton_parse)
baton_fuzzer(wire baton_prefill baton_decode baton_cluster)
