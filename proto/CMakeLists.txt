find_program(PROTOC_C protoc-c REQUIRED)
add_custom_command(
  OUTPUT baton.pb-c.c baton.pb-c.h
  COMMAND ${PROTOC_C} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --c_out=. baton.proto
  DEPENDS baton.proto)
add_library(baton_proto STATIC baton.pb-c.c)
target_include_directories(baton_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(baton_proto PUBLIC PkgConfig::protobuf)
