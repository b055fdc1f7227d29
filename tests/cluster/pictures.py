"""Images in requests, and a router that reads them without any worker."""

import base64
import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster import DATA, PATIENCE_S, Cluster, Json, free_port, launch, wait_for

MODEL = DATA / "vision/qwen3-vl"
WIDE, TALL, LARGE = ((DATA / f"vision/images/{name}.png").read_bytes() for name in ("wide", "tall", "large"))


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image(source: bytes | str, **fields: str) -> Json:
    return {
        "type": "image_url",
        "image_url": {"url": data_url(source) if isinstance(source, bytes) else source, **fields},
    }


def claiming(width: int, height: int) -> bytes:
    """A PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + WIDE[24:29]
    return WIDE[:12] + header + struct.pack(">I", zlib.crc32(header)) + WIDE[33:]


def refusal(router: Cluster, path: str, request: Json, status: int = 400) -> Json:
    answered, body = router.call(path, request)
    assert answered == status, body
    return json.loads(body)["error"]


@contextmanager
def lone_router(*flags: object, model: Path = MODEL, env: dict[str, str] | None = None) -> Iterator[Cluster]:
    port = free_port()
    addresses = ("--port", port, "--control-port", 0)
    with launch("baton-router", "--model", model, *addresses, *flags, port=port, env=env) as router:
        wait_for(lambda: "workers dial" in router.log or router.process.poll(), "the router")
        yield router
        router.process.terminate()
        assert router.process.wait(PATIENCE_S) == 0
