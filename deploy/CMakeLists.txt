baton_library(trace trace baton_base)
baton_library(cli cli baton_options baton_hub baton_checkpoint PkgConfig::curl ${CMAKE_DL_LIBS})
baton_program(baton cli/main.c baton_cli)
