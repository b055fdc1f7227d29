"""A file system that can really hang: every call on it waits in the kernel while its FUSE server is stopped."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster import wait_for


@contextmanager
def hanging_disk(scratch: Path) -> Iterator[tuple[Path, subprocess.Popen]]:
    """Its folder, and the server to send SIGSTOP and SIGCONT. Skips the test where it cannot be mounted."""
    if os.geteuid() != 0 or not shutil.which("bindfs"):
        pytest.skip("a disk that hangs needs root and bindfs")
    files, folder = scratch / "files", scratch / "mounted"
    files.mkdir()
    folder.mkdir()
    server = subprocess.Popen(["bindfs", "-f", files, folder])
    try:
        wait_for(lambda: server.poll() is not None or folder.is_mount(), "the mount")
        if server.poll() is not None:
            pytest.skip("this machine allows no FUSE mount")
        yield folder, server
    finally:
        server.kill()
        server.wait()
        subprocess.run(["umount", "--lazy", folder], capture_output=True, check=False)
