# Benchmarks of single parts. They print figures, and are not tests.
add_library(bench_gpu STATIC gpu_bench.c)
target_link_libraries(bench_gpu PUBLIC baton_backend)

baton_program(bench_transfer transfer.c test_transfer_support)
baton_program(bench_attention attention.c bench_gpu)
baton_program(bench_window window.c bench_gpu)
baton_program(bench_gpu_kernels gpu_kernels.c bench_gpu)
baton_program(bench_cpu_kernels cpu_kernels.c baton_backend)
baton_program(bench_placement placement.c baton_cluster baton_trace)
baton_program(bench_relay relay.c baton_rpc baton_api)
baton_program(bench_masks masks.c baton_grammar)
baton_program(bench_schemas schemas.c baton_grammar)
baton_program(bench_vision vision.c baton_vision)
