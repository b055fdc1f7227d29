"""Measures what rounding an F16 checkpoint to BF16 costs, against transformers in F32.

It needs torch, transformers and pytest.

The default model is published in BF16, so it gets F16 mantissas in two ways: each weight is spread over the interval
that rounds to it, as in a model that was trained in F16, or it is briefly fine-tuned in F32. GPT-2, which Baton does not
run, has full mantissas of its own. The text is Python's reference manual.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))
from cluster import start

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, SCORED_WINDOWS, TRAINED_WINDOWS = 256, 16, 16


def spread(model, _windows) -> None:
    for weight in model.parameters():
        step = torch.ldexp(torch.ones_like(weight), torch.frexp(weight).exponent - 8)
        weight.data += (torch.rand_like(weight) - 0.5) * step


def fine_tune(model, windows) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for window in windows[:, None]:
        model(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def scores(model, windows) -> torch.Tensor:
    return torch.stack([model(w[None]).logits[0, :-1].log_softmax(-1).gather(1, w[1:, None])[:, 0] for w in windows])


def scores_in_baton(folder: str, tokenizer, windows) -> torch.Tensor:
    tokenizer.save_pretrained(folder)
    with start("--prefill 0 --kv-tokens 1024", folder) as cluster:
        answers = [cluster.ask({"prompt": w.tolist()}, echo=True, max_tokens=0, logprobs=0) for w in windows]
    return torch.tensor([answer.logprobs[1:] for answer in answers])


def report(label: str, got: torch.Tensor, right: torch.Tensor) -> None:
    loss = (right - got).flatten()
    perplexity, error = 100 * loss.mean().expm1(), 100 * loss.std() / len(loss) ** 0.5
    print(
        f"  {label}: log-probabilities differ by {loss.abs().mean():.4f}, perplexity by {perplexity:+.2f}% ± {error:.2f}"
    )


def measure(name: str, change=None) -> None:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[torch.randperm(len(windows))]
    scored = windows[:SCORED_WINDOWS]
    if change:
        change(model, windows[-TRAINED_WINDOWS:])
    with tempfile.TemporaryDirectory() as folder:
        model.half().save_pretrained(folder)
        in_baton = scores_in_baton(folder, tokenizer, scored) if change else None
    right = scores(model.float(), scored)
    print(f"{name} {change.__name__ if change else ''}: perplexity {(-right.mean()).exp():.2f}")
    for weight in model.parameters():
        if weight.dim() == 2:  # Baton keeps vectors in F32.
            weight.data = weight.data.bfloat16().float()
    rounded = scores(model, scored)
    report("rounded matrices, in F32", rounded, right)
    if change:
        report("Baton", in_baton, right)
        report("Baton, against the rounded matrices", in_baton, rounded)


torch.manual_seed(0)
measure("openai-community/gpt2")
measure(DEFAULT_MODEL, spread)
measure(DEFAULT_MODEL, fine_tune)
