"""Times llama-cpp-python through its batch API. Prints the seconds of a prefill, and of a step of 1 and STREAMS.

Usage: llama_peer.py GGUF THREADS PROMPT_TOKENS REPLY_TOKENS STREAMS
"""

import json
import statistics
import sys
import time

import llama_cpp as peer


def main() -> None:
    threads, n_prompt, n_reply, n_streams = map(int, sys.argv[2:])
    peer.llama_backend_init()
    model = peer.llama_model_load_from_file(sys.argv[1].encode(), peer.llama_model_default_params())
    settings = peer.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = n_streams * (n_prompt + n_reply), n_streams
    settings.n_threads = settings.n_threads_batch = threads
    context, batch = peer.llama_init_from_model(model, settings), peer.llama_batch_init(n_prompt, 0, 1)

    def run(rows: list[tuple[int, int]]) -> float:
        """Rows are (stream, position). Only each stream's last one gets logits."""
        batch.n_tokens, last = len(rows), rows[-1][1]
        for i, (stream, position) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = 100 + stream + position, position, position == last
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
        begin = time.perf_counter()
        assert peer.llama_decode(context, batch) == 0
        peer.llama_synchronize(context)
        return time.perf_counter() - begin

    prefills, steps = [], []
    for count in 1, n_streams:
        peer.llama_memory_clear(peer.llama_get_memory(context), True)
        prefills += [run([(stream, position) for position in range(n_prompt)]) for stream in range(count)]
        times = [run([(stream, n_prompt + i) for stream in range(count)]) for i in range(n_reply)]
        steps.append(statistics.median(times))
    print(json.dumps([statistics.median(prefills), *steps]))


if __name__ == "__main__":
    main()
