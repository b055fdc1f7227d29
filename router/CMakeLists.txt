baton_library(template template baton_base PkgConfig::utf8proc)
baton_library(router . baton_template baton_tokenizer baton_checkpoint baton_cache baton_rpc baton_options
              baton_hub PkgConfig::event)
baton_program(baton-router main.c baton_router)
