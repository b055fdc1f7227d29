baton_library(page . baton_http)

file(GLOB files CONFIGURE_DEPENDS files/*)
add_custom_command(OUTPUT files.c
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/files -DOUTPUT=files.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${files} VERBATIM)
target_sources(baton_page PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/files.c)
