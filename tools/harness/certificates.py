"""A throwaway certificate authority, with one server and one client certificate."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Certificates:
    ca: Path
    server_cert: Path
    server_key: Path
    client_cert: Path
    client_key: Path


def make_certificates(directory: Path, client_name: str = "postgres") -> Certificates:
    """The server's certificate is valid for localhost and 127.0.0.1."""
    directory.mkdir(parents=True, exist_ok=True)

    def issue(stem: str, name: str, *options: str) -> tuple[Path, Path]:
        cert, key = directory / f"{stem}.crt", directory / f"{stem}.key"
        request = "openssl req -x509 -nodes -days 3650 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        subprocess.run(
            [*request.split(), "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *options],
            check=True,
            capture_output=True,
        )
        key.chmod(0o600)
        return cert, key

    ca, ca_key = issue("ca", "Throwaway CA")
    leaf = ["-CA", str(ca), "-CAkey", str(ca_key), "-addext", "basicConstraints=critical,CA:FALSE"]
    server = issue("server", "localhost", *leaf, "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1")
    return Certificates(ca, *server, *issue("client", client_name, *leaf))
