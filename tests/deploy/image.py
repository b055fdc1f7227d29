"""Runs the Dockerfile's steps without a container engine, in overlays of a debootstrap root, and tries the result.

Usage, as root:  build/venv/bin/python tests/deploy/image.py FOLDER cpu|cuda [ARG=VALUE ...]

It downloads packages and compiles, so tests/run leaves it out. FOLDER keeps each step's layer, and a second run redoes
only what changed. The cuda target takes micromamba from PATH.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import ROOT, TINY, Cluster, free_port, golden, wait_for

AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What an engine lends a container. The machine's authorities let downloads through a proxy that has its own.
LENT = {Path("/etc/resolv.conf"): "etc/resolv.conf", Path("/etc/hosts"): "etc/hosts", AUTHORITIES: "run/authorities"}


@dataclass(frozen=True)
class Image:
    layers: tuple[Path, ...]  # newest first
    env: dict[str, str] = field(default_factory=lambda: {"PATH": PATH, "HOME": "/root"})
    user: str = "0:0"
    command: tuple[str, ...] = ()


def quote(*words: object) -> str:
    return shlex.join(map(str, words))


def mount(image: Image, folder: Path) -> str:
    """Shell that mounts `image` at folder/root. Changes go to folder/layer."""
    prepare = quote("mkdir", "-p", folder / "root", folder / "layer", folder / "work")
    options = f"lowerdir={':'.join(map(str, image.layers))},upperdir={folder}/layer,workdir={folder}/work"
    return prepare + "\n" + quote("mount", "-t", "overlay", "overlay", "-o", options, folder / "root")


def privately(*lines: str) -> list[str]:
    """A command that runs lines of shell. Their mounts end with them."""
    return ["unshare", "--mount", "bash", "-ec", "\n".join(lines)]


def enter(image: Image, root: Path, *command: object) -> list[str]:
    """Shell that runs `command` in a mounted image, with its user and variables."""
    lines = [quote("mount", "--rbind", f"/{name}", root / name) for name in ("dev", "proc", "sys")]
    lines += [quote("mount", "-t", "tmpfs", "tmpfs", root / "run")]
    for source, target in LENT.items():
        lines += [quote("touch", root / target), quote("mount", "--bind", "-r", source, root / target)]
    variables = [f"{name}={value}" for name, value in image.env.items()]
    return [*lines, quote("exec", "chroot", f"--userspec={image.user}", root, "env", "-i", *variables, *command)]


def fingerprint(path: Path) -> bytes:
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    return b"".join(bytes(file) + hashlib.sha256(file.read_bytes()).digest() for file in files)


@dataclass
class Builder:
    folder: Path
    arguments: dict[str, str]
    stages: dict[str, Image] = field(default_factory=dict)

    def debian(self) -> Image:
        root = self.folder / "debian"
        if not root.exists():
            subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
        return Image((root,))

    def micromamba(self) -> Image:
        root = self.folder / "micromamba"
        (root / "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(shutil.which("micromamba") or sys.exit("micromamba is not in PATH"), root / "bin")
        return Image((root,))

    def context(self) -> Path:
        folder = self.folder / "context"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        kept = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        subprocess.run(["cp", "-a", *kept, folder], cwd=ROOT, check=True)
        return folder

    def add_layer(self, image: Image, lines: list[str], inputs: bytes = b"") -> Image:
        """Runs `lines` with `image` mounted at step/root, unless an earlier run did."""
        step = self.folder / "step"
        layer = self.folder / hashlib.sha256(repr((image, lines)).encode() + inputs).hexdigest()[:12]
        if not layer.exists():
            shutil.rmtree(step, ignore_errors=True)
            subprocess.run(privately(mount(image, step), *lines), check=True, stdin=subprocess.DEVNULL)
            (step / "layer").rename(layer)
        return replace(image, layers=(layer, *image.layers))

    def copy(self, image: Image, words: list[str]) -> Image:
        *option, source, target = words
        if option:
            lines, inputs = [mount(self.stage(option[0].removeprefix("--from=")), self.folder / "step/from")], b""
            origin = self.folder / "step/from/root"
        else:
            origin = self.context()
            lines, inputs = [], fingerprint(origin / source)
        found, to = f"{quote(origin)}/{source}", f"{self.folder}/step/root{target}"
        lines += [
            quote("mkdir", "-p", os.path.dirname(to)),
            f"cp -a{'' if to.endswith('/') else 'T'} {found} {quote(to)}",
        ]
        return self.add_layer(image, lines, inputs)

    def stage(self, name: str) -> Image:
        if name in self.stages:
            return self.stages[name]
        if name == "debian:12-slim":
            return self.debian()
        if name.startswith("mambaorg/micromamba:"):
            return self.micromamba()
        text = (ROOT / "deploy/docker/Dockerfile").read_text()
        base, body = re.search(rf"^FROM (\S+) AS {name}\n(.*?)(?=^FROM|\Z)", text, re.MULTILINE | re.DOTALL).groups()
        image, arguments = self.stage(base), dict.fromkeys(["MAMBA_SSL_VERIFY", "PIP_CERT"], "/run/authorities")
        for instruction, rest in re.findall(r"^([^#\s]+) (.*)", body, re.MULTILINE):
            print(f"== {name}: {instruction} {rest}", flush=True)
            match instruction:
                case "ARG":
                    key, default = rest.split("=")
                    arguments[key] = self.arguments.get(key, default)
                case "ENV":
                    image = replace(image, env=image.env | dict(word.split("=", 1) for word in rest.split()))
                case "USER":
                    image = replace(image, user=rest)
                case "CMD":
                    image = replace(image, command=tuple(json.loads(rest)))
                case "COPY":
                    image = self.copy(image, rest.split())
                case "RUN":
                    building = replace(image, env=image.env | arguments)
                    image = self.add_layer(image, enter(building, self.folder / "step/root", "sh", "-c", rest))
                case _:
                    assert instruction == "EXPOSE", f"{instruction} is not known here"
        self.stages[name] = image
        return image


def container(image: Image, folder: Path, *command: object) -> list[str]:
    """Runs as Compose and the chart would have it: read-only but for /tmp, with the test model at /models."""
    root = folder / "root"
    *prepare, start = enter(image, root, *command)
    return privately(
        mount(image, folder),
        *prepare,
        quote("mount", "-t", "tmpfs", "tmpfs", root / "tmp"),
        quote("mount", "--bind", "-r", TINY, root / "models"),
        quote("mount", "-o", "remount,bind,ro", root),
        start,
    )


def check_contents(image: Image, folder: Path, target: str) -> None:
    def shell(line: str) -> str:
        return subprocess.run(container(image, folder, "sh", "-c", line), stdout=-1, text=True, check=True).stdout

    assert shell("id -un") == "baton\n"
    assert not shell(r"find / -xdev \( -name 'python[0-9]*' -o -name 'libpython*' \) -type f 2>/dev/null || true")
    if target == "cuda":
        assert "not found" not in shell("ldd /usr/lib/baton/baton-cuda.so /opt/gpu/lib/libnccl.so.2")
        assert "not found" not in shell("ldd /opt/gpu/lib/libcudnn.so.9 /opt/gpu/lib/libnvrtc.so.*")
        assert "/opt/gpu/lib/libucp" in shell("ldd /usr/bin/baton-decode")
        assert "not found" not in shell(
            "cd /opt/gpu/lib/ucx && ldd libuct_ib.so.0 libuct_cuda.so.0 | grep -v -e libcuda.so -e libnvidia-ml"
        )
    else:
        assert "/lib/baton/ucx/lib/libucp" in shell("ldd /usr/bin/baton-decode")
    print("Package:", shell("dpkg-query -W -f '${Installed-Size}' baton"), "KiB")
    print("Image:", shell("du -smx / 2>/dev/null | cut -f1").strip(), "MiB")


def check_serving(image: Image, folder: Path) -> None:
    port, log = free_port(), folder / "log"
    flags = ["--model", "/models", "--host", "127.0.0.1", "--port", port, "--kv-tokens", 8192, "--split", "always"]
    with log.open("w") as output:
        process = subprocess.Popen(container(image, folder, *image.command, *flags), stdout=output, stderr=output)
    cluster = Cluster(port, process, log)
    try:
        wait_for(lambda: cluster.is_ready(2), "the cluster")
        assert Path(f"/proc/{process.pid}").stat().st_uid != 0
        for case in golden("recall")[:3]:
            answer = cluster.ask(case["request"])
            assert answer.ids == case["reply_ids"] and answer.prefill
    finally:
        process.terminate()
        print(cluster.log)
    assert process.wait() == 0


def main(folder: str, target: str, *arguments: str) -> None:
    work = Path(folder).resolve()
    work.mkdir(parents=True, exist_ok=True)
    image = Builder(work, dict(argument.split("=", 1) for argument in arguments)).stage(target)
    shutil.rmtree(work / "container", ignore_errors=True)
    check_contents(image, work / "container", target)
    check_serving(image, work / "container")
    print(f"The {target} image has no Python, runs without root, and gives the golden answers.")


if __name__ == "__main__":
    if len(sys.argv) < 3 or os.geteuid() != 0:
        sys.exit(__doc__)
    main(*sys.argv[1:])
