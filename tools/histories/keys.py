"""The age keys of a history, and who has been given them."""

from pathlib import Path

from harness.account import give_to_server
from harness.age import AgeKey


class Keys:
    def __init__(self, home: Path) -> None:
        self.identities = home / "identities.txt"
        """It has every key that there has been."""
        self.for_backups: list[str] = []
        self.for_archivers: list[str] = []
        self.may_change = False
        self.has_plain_past = False
        self.last_plain_segment: str | None = None
        """Once it is set, all later WAL must be encrypted."""

    def add(self, path: Path, *, tells_archivers: bool) -> None:
        key = AgeKey.generate(path)
        with self.identities.open("a") as identities:
            identities.write(f"{key.secret}\n")
        give_to_server(self.identities)
        self.for_backups = [key.encrypt_to]
        if tells_archivers:
            self.for_archivers = [key.encrypt_to]

    def options_for(self, command: str) -> list[str]:
        """Only a command that reads data gets an identity."""
        if command == "backup":
            return self.for_backups
        if command == "archive":
            return self.for_archivers
        if command != "restore" or not self.for_backups:
            return []
        return [
            f"--identity={self.identities}",
            *(["--set=encryption.allow_plain=true"] if self.has_plain_past else []),
        ]
