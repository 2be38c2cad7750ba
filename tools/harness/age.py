"""Keys and files of the real `age` program."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.account import give_to_server


@dataclass(frozen=True)
class AgeKey:
    path: Path
    recipient: str

    @classmethod
    def generate(cls, path: Path) -> "AgeKey":
        """The server's account may read the file."""
        subprocess.run(["age-keygen", "-o", path], check=True, capture_output=True)
        give_to_server(path)
        return cls.read(path)

    @classmethod
    def read(cls, path: Path) -> "AgeKey":
        return cls(path, subprocess.check_output(["age-keygen", "-y", path], text=True).strip())

    @property
    def secret(self) -> str:
        return self.path.read_text().split()[-1]

    @property
    def encrypt_to(self) -> str:
        return f"--encrypt-to={self.recipient}"

    @property
    def identity(self) -> str:
        return f"--identity={self.path}"

    def encrypt(self, content: bytes) -> bytes:
        return subprocess.check_output(["age", "-r", self.recipient], input=content)

    def decrypt(self, content: bytes) -> bytes:
        return subprocess.check_output(["age", "-d", "-i", self.path], input=content)
