"""Draws throughput against time per token, as the batch grows."""

from pathlib import Path

from gpu import reference, serving
from shapes import QWEN3, V2_LITE
from timing import decode_step

BATCHES = (1, 8, 16, 32, 64, 128)


def draw(path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for shape in QWEN3, V2_LITE:
        with serving(shape) as cluster:
            steps = [decode_step(cluster, shape, batch) for batch in BATCHES]
        points = [(1e3 * step.seconds, batch / step.seconds) for batch, step in zip(BATCHES, steps, strict=True)]
        axes.plot(*zip(*points, strict=True), marker="o", label=f"{shape.name}'s shape")
        for batch, point in zip(BATCHES, points, strict=True):
            axes.annotate(str(batch), point, xytext=(-4, 6), textcoords="offset points", ha="right", fontsize=8)
    axes.set(xlabel="Milliseconds per token of one stream", ylabel="Tokens a second, all streams", xlim=0, ylim=0)
    axes.set_title(f"Decode on one {reference('ceilings')['gpu']}, by batch size")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})
