baton_library(cpu . baton_base)
