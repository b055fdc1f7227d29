"""Matrix products and experts, as shares of their roofline."""

import subprocess
from argparse import Namespace
from itertools import groupby

import table
from cluster import BIN
from gpu import reference

ROWS = (1, 64, 1024, 8192)
HEADER = ("Operator", "1 row", *(f"{rows:,}" for rows in ROWS[1:]))


def products(_: Namespace) -> None:
    top = reference("ceilings")
    output = subprocess.run([BIN.parent / "tests/bench_products"], check=True, stdout=subprocess.PIPE, text=True).stdout
    for name, lines in groupby((line.split("\t") for line in output.splitlines()), key=lambda line: line[0]):
        rate, cells = top["flops" if "BF16" in name else "fp8_flops"], {}
        for rows, us, size, flops in (line[1:] for line in lines):
            seconds, least = float(us) / 1e6, max(float(size) / top["bytes_per_s"], float(flops) / rate)
            cells[int(rows)] = f"{table.duration(seconds)}, {least / seconds:.0%}"
        table.row(name, *(cells[rows] for rows in ROWS), header=HEADER)
