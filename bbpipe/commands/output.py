"""What a command prints on stdout."""

from typing import Any

import msgspec

from bbpipe.display.base import printable


def print_json(value: Any) -> None:
    _print(msgspec.json.format(msgspec.json.encode(value)))


def print_text(text: str) -> None:
    _print(printable(text).encode(errors="backslashreplace"))


def _print(data: bytes) -> None:
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(data + b"\n")


def print_table(rows: list[list[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_text("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
