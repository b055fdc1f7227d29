baton_library(prefill . baton_worker)
baton_program(baton-prefill main.c baton_prefill)
