baton_library(decode . baton_worker)
baton_program(baton-decode main.c baton_decode)
