"""Reads a router's /metrics and its request log."""

import json
import re

from cluster import Cluster, Json, wait_for


class Scrape:
    def __init__(self, cluster: Cluster) -> None:
        status, body = cluster.call("/metrics")
        assert status == 200, body
        self.text = body.decode()
        self.samples = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^([\w:]+)\{(.*)\} (\S+)$", self.text, re.MULTILINE)
        ]

    def __call__(self, name: str, **wanted: str) -> float:
        """The sum of the samples that have these labels."""
        values = [value for each, labels, value in self.samples if each == name and wanted.items() <= labels.items()]
        assert values, f"there is no {name} with {wanted}"
        return sum(values)


def logged(cluster: Cluster, request_id: str) -> Json:
    """A request's one log line, which may follow its reply."""
    (line,) = wait_for(lambda: re.findall(rf'^\{{.*"id":"{request_id}".*\}}$', cluster.log, re.MULTILINE), "a log line")
    return json.loads(line)
