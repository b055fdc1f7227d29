"""The table of results, printed in Markdown as its rows are measured."""

HEADER = "| Measure | Baton | Against | Ratio | Target |\n| --- | --- | --- | --- | --- |"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def goal(text: str, met: bool) -> str:
    return text if met else f"**{text}: missed**"


def share(measure: str, seconds: float, limit: str, limit_seconds: float, target: float) -> None:
    """Of a limit that the hardware sets."""
    ratio = limit_seconds / seconds
    against = f"{limit}, {duration(limit_seconds)}"
    row(measure, duration(seconds), against, f"{ratio:.1%}", goal(f"{target:.0%}", ratio >= target))


def speed(measure: str, seconds: float, other: str, other_seconds: float | None, target: float) -> None:
    """Above 1 is faster than the other, whose time is None if it was not run."""
    if other_seconds is None:
        row(measure, duration(seconds), f"{other}: not run", "", f"{target:.3g}×")
        return
    ratio = other_seconds / seconds
    against = f"{other}, {duration(other_seconds)}"
    row(measure, duration(seconds), against, f"{ratio:.3g}×", goal(f"{target:.3g}×", ratio >= target))
