baton_library(trace trace baton_base)
baton_library(client client baton_options PkgConfig::curl)
baton_library(cli cli baton_client baton_hub baton_checkpoint ${CMAKE_DL_LIBS})
baton_program(baton cli/main.c baton_cli)
