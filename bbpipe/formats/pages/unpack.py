#!/usr/bin/env python3
"""Turns an archive in bbpipe's `pages` compression into a plain tar, or combines a chain of unpacked backups.

usage: bbpipe-unpack [FILE...] | tar -x
       bbpipe-unpack --combine FULL INCREMENTAL...

Several files are read as one, and with none it reads stdin. With --combine, give the directories oldest first: the last
becomes the whole data directory, and the others are only read. The exit code is 3 for a damaged archive or chain.
This file needs nothing of bbpipe: only Python 3.9 or later and, to unpack, the program `zstd`.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import accumulate
from pathlib import Path

Read = Callable[[int], bytes]
Shape = tuple[int, list[tuple[int, ...]]]
MAX_BYTES = 8 << 20
PATCH_PATH = re.compile(r"(global|base/\d+|pg_tblspc/.+)/INCREMENTAL\.\d[\w.]*")
PARENT_LINES = re.compile(rb"^INCREMENTAL FROM LSN: (\w+)/0*(\w+)\nINCREMENTAL FROM TLI: (\d+)\n", re.MULTILINE)


def number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def rows_of(count: int, codes: bytes, read: Read) -> Iterator[bytes]:
    """Read a table's columns, and give its rows."""
    width, columns = len(codes) // 2, list[bytes]()
    table = bytearray(count * width)
    for code, argument in struct.iter_unpack("BB", codes):
        column = read(count) if code else bytes([argument]) * count
        if code == 2:
            column = bytes(total & 255 for total in accumulate(column))
        elif code == 3:
            last, values = [0] * 256, bytearray(column)
            for row, key in enumerate(columns[argument]):
                values[row] = last[key] = last[key] + values[row] & 255
            column = bytes(values)
        table[len(columns) :: width] = column
        columns.append(column)
    whole = bytes(table)
    return (whole[start : start + width] for start in range(0, len(whole), width))


class Form:
    """The streams and the tables of one regrouped frame."""

    def __init__(self, read: Read) -> None:
        self.shapes: list[Shape] = []
        for _ in range(read(1)[0]):
            flags, count = read(2)
            self.shapes.append((flags, list(struct.iter_unpack("BBB", read(3 * count)))))
        sizes = struct.unpack("<11I", read(44))
        widths = [44, 2, 6, 6] + [2 + sum(width for _, width, _ in fields) for _, fields in self.shapes]
        entries = [(number(read(4)), read(2 * width)) for width in widths]
        streams = [BytesIO(read(size)).read for size in sizes]
        self.pointers, self.padding, self.others, self.hole_bytes, self.rests, *self.tails = streams
        self.pages, self.offsets, self.holes, self.tids, *self.rows = [rows_of(*each, read) for each in entries]

    def content(self) -> bytes:
        pieces = [self.others(number(row[:4])) + self.page(row[4:28], row[28:]) for row in self.pages]
        return b"".join(pieces) + self.others(-1)

    def page(self, header: bytes, special_space: bytes) -> bytes:
        lower, upper, special = struct.unpack_from("<HHH", header, 12)
        page = bytearray(header.ljust(special, b"\0") + special_space[: 8192 - special])
        main_run, side_run = special, 0
        for index, code in enumerate(self.pointers((lower - 24) // 4)):
            shape, place, length = code & 15, code >> 4 & 3, 0
            offset = number(next(self.offsets)) if place == 2 else 0
            if shape:
                content = self.build_tuple(self.shapes[shape - 1], next(self.rows[shape - 1]), index + 1)
                length = len(content)
                content += self.padding(-length % 8)
                if place == 0:
                    offset = main_run = main_run - len(content)
                else:
                    offset = side_run = side_run - len(content) if place == 1 else 8 * offset
                page[offset : offset + len(content)] = content
            struct.pack_into("<I", page, 24 + 4 * index, offset | code >> 6 << 15 | length << 17)
        bottom = lower + lower % 8
        page[lower:bottom] = self.padding(bottom - lower)
        while upper > bottom:
            literal, count, distance = (8 * words for words in struct.unpack("<HHH", next(self.holes)))
            page[upper - literal : upper] = self.hole_bytes(literal)
            top = upper - literal
            upper = top - count if count else bottom
            for end in range(top, upper, -distance) if distance else ():
                start = max(upper, end - distance)
                page[start:end] = page[start + distance : end + distance]
        return bytes(page)

    def build_tuple(self, shape: Shape, row: bytes, own_number: int) -> bytearray:
        (flags, fields), content, at = shape, bytearray(), 0
        for alignment, width, stream in fields:
            value, at = row[at : at + width], at + width
            content += bytes(-len(content) % alignment)
            if stream:
                tails = self.tails[stream - 1]
                if value[0] & 1:
                    size = 18 if value[0] == 1 else value[0] >> 1
                else:
                    content += bytes(-len(content) % 4)
                    value += tails(max(0, 4 - width))
                    size = number(value[:4]) >> 2
                value = value[:size] + tails(max(0, size - len(value)))
            content += value
        if flags & 1:
            content[16] = content[16] + own_number & 255
        rest = number(row[at:])
        if flags & 2:
            content += b"".join(next(self.tids) for _ in range(rest // 6))
            rest %= 6
        return content + self.rests(rest)


def contents(read: Read) -> Iterator[bytes]:
    """The content of each frame."""
    while start := read(8):
        magic, size = struct.unpack("<4sI", start)
        is_skippable = number(magic) >> 4 == 0x184D2A5
        if not (is_skippable or magic == b"\x89BPG") or size > MAX_BYTES:
            raise ValueError("no frame starts where one should")
        if len(body := read(size)) < size:
            raise ValueError("it is cut short")
        if is_skippable:
            continue
        if zlib.crc32(body[:-4]) != number(body[-4:]):
            raise ValueError("a frame does not match its checksum")
        version, is_regrouped, content_bytes = struct.unpack_from("<BBI", body)
        if version != 1:
            raise ValueError(f"it is of version {version}, which needs a later bbpipe-unpack")
        pieces, packed = BytesIO(body[6:-4]), b""
        while length := number(pieces.read(4)):
            packed += pieces.read(length)
        content = subprocess.run(["zstd", "-dc"], input=packed, stdout=subprocess.PIPE, check=True).stdout
        content = Form(BytesIO(content).read).content() if is_regrouped else content
        if len(content) != content_bytes:
            raise ValueError("a frame's parts do not fit together")
        yield content


def unpack(names: list[str]) -> None:
    if not shutil.which("zstd"):
        raise OSError("the program zstd is not on the PATH; install it")
    files, ending = [open(name, "rb") for name in names] or [open(0, "rb")], b""  # noqa: SIM115

    def read(count: int) -> bytes:
        data = b""
        while files and len(data := data + files[0].read(count - len(data))) < count:
            files.pop(0)
        return data

    with open(1, "wb") as output:
        for content in contents(read):
            output.write(content)
            ending = (ending + content[-1024:])[-1024:]
    if ending != bytes(1024):
        raise ValueError("it is cut short")


def require_chain(backups: list[Path]) -> None:
    """The labels must fit, and so must the identities in bbpipe's records, since LSNs repeat after a restore."""
    start: list[tuple[bytes, ...]] = []
    own_id, system_ids = None, set[bytes]()
    for backup in backups:
        label, manifest = (backup / "backup_label").read_bytes(), (backup / "backup_manifest").read_bytes()
        new_id, parent_id, *_ = [*re.findall(rb'{\\"id\\":\\"(\w+)', manifest), None, None]
        system_ids.add((backup / "global/pg_control").read_bytes()[:8])
        if PARENT_LINES.findall(label) != start or len(system_ids) > 1 or len({own_id, parent_id} - {None}) > 1:
            raise ValueError(f"{backup} " + ("does not build on the backup before it" if start else "is incremental"))
        start = re.findall(rb"START WAL LOCATION: (\w+)/0*(\w+).*\nSTART TIMELINE: (\d+)", label, re.DOTALL)
        own_id = new_id


def apply(patch: Path, file: Path) -> None:
    """Cut the file to the length that an incremental file gives, and write that one's blocks into it."""
    with patch.open("rb") as source, file.open("r+b") as target:
        magic, count, length = struct.unpack("<III", source.read(12))
        blocks = struct.unpack(f"<{count}I", source.read(4 * count))
        source.read(-source.tell() % 8192 if count else 0)
        if magic != 0xD3AE1F0D or patch.stat().st_size != source.tell() + 8192 * count:
            raise ValueError(f"{patch} is no whole incremental file")
        target.truncate(8192 * min(length, 131072))
        for block in blocks:
            target.seek(8192 * block)
            target.write(source.read(8192))


def combine(backups: list[Path]) -> None:
    """If this is interrupted, the label still keeps a server from starting, and it can be run again."""
    require_chain(backups)
    *older, newest = backups
    listed = json.loads((newest / "backup_manifest").read_bytes())["Files"]
    paths = [newest / (each.get("Path") or os.fsdecode(bytes.fromhex(each["Encoded-Path"]))) for each in listed]
    newest_patches = [path for path in paths if PATCH_PATH.fullmatch(path.relative_to(newest).as_posix())]
    if lost := [path for path in paths if path.parts[len(newest.parts)] == "pg_tblspc" and not path.parent.is_dir()]:
        raise ValueError(f"{lost[0].parent} is missing; unpack that tablespace, and link it there")
    for patch in newest_patches:
        file = patch.with_name(patch.name.removeprefix("INCREMENTAL."))
        if file.exists() and not patch.exists():
            continue
        patches = [patch]
        for backup in reversed(older):
            if (whole := backup / file.relative_to(newest)).exists():
                break
            patches.append(whole.with_name(patch.name))
        shutil.copy(whole, file)
        for each in reversed(patches):
            apply(each, file)
    os.sync()
    for patch in newest_patches:
        patch.unlink(missing_ok=True)
    os.sync()
    (newest / "backup_label").write_bytes(PARENT_LINES.sub(b"", (newest / "backup_label").read_bytes()))
    (newest / "backup_manifest").unlink()
    os.sync()


def main() -> int:
    names = sys.argv[1:]
    combines = names[:1] == ["--combine"] and len(names) > 2
    if not combines and (names[0].startswith("-") if names else sys.stdin.isatty()):
        print(__doc__, end="")
        return 0 if names in (["-h"], ["--help"]) else 2
    try:
        if combines:
            combine([Path(name) for name in names[1:]])
        else:
            unpack(names)
    except OSError as error:
        print(f"bbpipe-unpack: error: {error}", file=sys.stderr)
        return 1
    except (ValueError, LookupError, StopIteration, RuntimeError, struct.error, subprocess.SubprocessError) as error:
        whole = "chain, oldest first" if combines else "`pages` archive"
        print(f"bbpipe-unpack: error: the input is damaged, or no whole {whole} ({error})", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
