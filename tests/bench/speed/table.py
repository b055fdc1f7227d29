"""The tables of results, printed in Markdown as their rows are measured."""

HEADER = ("Measure", "Baton", "Against", "Ratio", "Target")
headers: list[tuple[str, ...]] = []  # that have been printed


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def row(*cells: str, header: tuple[str, ...] = HEADER) -> None:
    """Another header begins another table."""
    if headers[-1:] != [header]:
        headers.append(header)
        print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    print(f"| {' | '.join(cells)} |", flush=True)


def goal(text: str, met: bool) -> str:
    return text if met else f"**{text}: missed**"


def speed(measure: str, seconds: float, other: str, other_seconds: float | None, target: float) -> None:
    """Above 1 is faster than the other, whose time is None if it was not run."""
    if other_seconds is None:
        row(measure, duration(seconds), f"{other}: not run", "", f"{target:.3g}×")
        return
    ratio = other_seconds / seconds
    against = f"{other}, {duration(other_seconds)}"
    row(measure, duration(seconds), against, f"{ratio:.3g}×", goal(f"{target:.3g}×", ratio >= target))
