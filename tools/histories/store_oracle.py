"""What the store must hold, whatever trouble it has had. It is read with `age` and `zstd`, past the relay."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import PurePath

from harness.waiting import wait_until
from histories import oracle
from histories.oracle import Fault, Kind, Refusal
from histories.places import CLAIM, MANIFEST, WAL_FOLDER
from histories.server import SEGMENT_BYTES, SEGMENT_NAME_LENGTH, parse_lsn, segment_name
from histories.witness import Promise
from histories.world import Backup, Count, World

AGE_START = b"age-encryption.org/v1\n"
MOST_LOOKS = 5


@contextmanager
def excusing_refusal(world: World) -> Iterator[None]:
    """In trouble, a command may fail. It still may not crash, hang, or exit with 0 and be wrong."""
    try:
        yield
    except Refusal as refusal:
        if not world.trouble or refusal.exit_code not in world.trouble.exit_codes:
            raise
        world.say(f"    {refusal.detail}\n    which is allowed: the store has {world.trouble.name}")
        world.tally[Count.REFUSALS] += 1


def check_promises(world: World, *, again: bool = False) -> None:
    """The store has all the WAL that was acknowledged. Each promise is checked once, unless `again` is set."""
    assert world.witness
    promises = [each for each in world.witness.promises() if again or each not in world.kept_promises]
    owed = [each for each in promises if not _may_have_expired(world, each.name)]
    # The service replaces the unfinished segment's object as it goes on, so one look may miss both.
    for _ in range(MOST_LOOKS):
        if not (broken := _broken(world, owed)):
            break
        owed = list(broken)
    else:
        promise, state = next(iter(broken.items()))
        what = f"{len(promise.content)} bytes of {promise.name}"
        raise Fault(Kind.LOST, f"{promise.giver} has acknowledged {what}, of which the store has {state}")
    world.tally[Count.PROMISES] += len(set(promises) - world.kept_promises)
    world.kept_promises.update(promises)


def _may_have_expired(world: World, name: str) -> bool:
    first_kept = segment_name(0, world.archive.expired_before_lsn)
    return not name.endswith(".history") and name[8:SEGMENT_NAME_LENGTH] < first_kept[8:]


def _broken(world: World, promises: Sequence[Promise]) -> dict[Promise, str]:
    """For each promise that is not kept, what the store has in its place."""
    names, broken = world.place.names(WAL_FOLDER), {}
    content_of = cache(lambda name: _content(world, name))
    for promise in promises:
        # A server pads the last segment of a timeline with zeros.
        wanted = promise.content.rstrip(b"\0") if promise.name.endswith(".partial") else promise.content
        holders = [name for name in names if _may_hold(PurePath(name), promise.name.removesuffix(".partial"))]
        if not any(content_of(name).startswith(wanted) for name in holders):
            broken[promise] = f"other bytes in {holders}" if holders else "nothing"
    return broken


def _may_hold(stored: PurePath, name: str) -> bool:
    is_unfinished = stored.name.startswith(f"{name}.") and stored.suffix == ".partial"
    return stored.parent.name == name[:16] and (stored.name == name or is_unfinished)


def _content(world: World, name: str) -> bytes:
    """Empty if the object is gone or unreadable."""
    last_plain = world.keys.last_plain_segment
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        stored = world.place.read(name)
        if stored.startswith(AGE_START):
            stored = _filtered(["age", "--decrypt", "--identity", str(world.keys.identities)], stored)
            world.tally[Count.ENCRYPTED] += 1
        elif last_plain is not None and PurePath(name).name[:SEGMENT_NAME_LENGTH] > last_plain:
            raise Fault(Kind.PLAIN_TEXT, f"{name} is not encrypted, though it was begun after an encrypted backup")
        return _filtered(["zstd", "--decompress", "--stdout"], stored)
    return b""


def _filtered(command: Sequence[str], content: bytes) -> bytes:
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def finished_backups(world: World) -> set[str]:
    """The names of those that look finished in the store."""
    paths = list(map(PurePath, world.place.names()))
    committed, claimed = ({str(path.parent) for path in paths if path.name == name} for name in (MANIFEST, CLAIM))
    return committed - claimed


def check_stored(world: World, backup: Backup) -> None:
    """A backup that has just exited with 0 is in the store, and encrypted if that was asked for."""
    names = world.place.names(f"{backup.name}/")
    if f"{backup.name}/{MANIFEST}" not in names:
        raise Fault(Kind.LOST, f"the backup {backup.name} has exited with 0, and the store has {names} of it")
    for name in names:
        if world.keys.for_backups and ".tar" in name and not world.place.read(name).startswith(AGE_START):
            raise Fault(Kind.PLAIN_TEXT, f"{name} is not encrypted")


def note_expiry(world: World, keep: int, removed: Sequence[str]) -> None:
    """Judges by the store what `expire` has done, which may have stopped halfway. It says that `removed` are gone."""
    for location in removed:
        if left := world.place.names(f"{PurePath(location).name}/"):
            raise Fault(Kind.WRONG_BACKUP, f"expire says that it removed {location}, but {left} is still there")
    finished = finished_backups(world)
    gone = [backup for backup in world.backups if backup.name not in finished]
    kept = [backup for backup in world.backups if backup not in gone]
    needed = [world.backups[-1], *world.full_backups[-keep:], *(each for backup in kept for each in backup.chain)]
    if lost := [backup.name for backup in gone if backup in needed]:
        raise Fault(Kind.WRONG_BACKUP, f"expire has removed {lost}, which is needed")
    world.say(f"    removed {[backup.name for backup in gone]}")
    world.backups = kept
    world.tally[Count.EXPIRED] += len(gone)
    oldest_lsn = min(parse_lsn(backup.lsns[0]) for backup in kept)
    world.archive.expired_before_lsn = max(world.archive.expired_before_lsn, oldest_lsn - oldest_lsn % SEGMENT_BYTES)


def check_nothing_is_left(world: World) -> None:
    """Once the servers and the service have stopped, all that bbpipe has started ends, and none of it has crashed."""
    assert world.offspring
    titles = world.offspring.titles
    with suppress(TimeoutError):
        wait_until(lambda: not titles(), "every process to end", oracle.PATIENCE_SECONDS)
    if left := titles():
        raise Fault(Kind.LEFT_OVER, str(left))
    for server in world.servers:
        oracle.require_no_traceback(f"the log of {server.name}", server.cluster.log())
