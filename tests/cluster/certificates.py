"""Self-signed certificates for localhost."""

import subprocess
from pathlib import Path


def make_certificate(folder: Path, name: str, *protection: str) -> tuple[Path, Path]:
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost".split()
    command += ["-addext", "subjectAltName=DNS:localhost", "-out", str(certificate), "-keyout", str(key)]
    subprocess.run([*command, *(protection or ["-noenc"])], check=True, capture_output=True)
    return certificate, key
