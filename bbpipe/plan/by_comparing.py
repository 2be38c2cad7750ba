"""Gathers the hashes of a parent's chain, so that a source can compare the server's pages with them."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from msgspec.structs import replace

from bbpipe.formats.map.blocks import MapPointer
from bbpipe.formats.map.reader import BackupMap
from bbpipe.pgformats.archives import MAIN
from bbpipe.pipeline.errors import RunError, failing_to, spell
from bbpipe.plan.base import Plan
from bbpipe.plan.by_summaries import Summarized
from bbpipe.plan.candidate import FULL_HINT, Candidate
from bbpipe.plan.endpoint import choose_server
from bbpipe.repository.backup import Backup
from bbpipe.repository.chain_hashes import ChainHashes, HashedFile, files_by_reading, files_in_map
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import MAP_COPY_NAME
from bbpipe.repository.stores.base import in_parallel
from bbpipe.server.lineage.proof import Server
from bbpipe.stages.comparing.audit import Audit
from bbpipe.stages.deferred.spool import large_files_folder

MAPS_AT_ONCE = 32


def hashes_of_chain(plan: Plan, candidate: Candidate, server: Server, *, may_read: bool) -> ChainHashes:
    """Raises a BbpipeError that says why the job cannot compare its pages with that chain.

    With `may_read`, a tar backup that has no hashes is read through. A plain one always is.
    """
    job, chain = plan.job, candidate.chain
    if job.kind.ends_on_server:
        raise RunError("the pages do not come to this host, so they cannot be compared", "choose another target")
    if job.source.compression and not job.kind.makes_directory:
        hint = f"use {spell('target.compression')} instead"
        raise RunError("an archive that the server compresses cannot be compared", hint)
    if not chain or chain[0].parent:
        lacking = f"the rest of {candidate.location}'s chain" if chain else "the backup that the manifest describes"
        raise RunError(f"{lacking} is not at hand, so there is nothing to compare with", FULL_HINT)
    if server.cluster.has_page_checksums and not candidate.had_page_checksums(may_scan=may_read):
        raise candidate.checksums_turned_on()
    for backup in chain:
        if not (_has_hashes(backup, plan.hash_seed) or _can_be_read(backup.stored, may_read=may_read)):
            raise RunError(f"{backup.location} has no hashes of its pages to compare with", FULL_HINT)
    with failing_to("write to", large_files_folder()):
        hashes = ChainHashes(plan.hash_seed, large_files_folder())
        if not plan.is_dry_run:
            _Gathering(plan, server, hashes).add(list(chain))
    return hashes


def audit_of(candidate: Candidate, server: Server, summarized: Summarized) -> Audit:
    ends = [backup.reached_lsn for backup in candidate.chain]
    last_read = max(number for number, backup in enumerate(candidate.chain) if not backup.trusts_parent)
    is_same_primary = not server.is_standby and candidate.reading.primary_timeline == server.history.timeline
    had_checksums = all(backup.record and backup.record.has_page_checksums for backup in candidate.chain)
    is_exact = is_same_primary and had_checksums and server.cluster.has_page_checksums
    if is_exact:
        # A merged backup has read no page itself. Which of its pages are later than that reading is not known, so only
        # where no harmless difference is possible may one of those be taken for a miss.
        ends[last_read] = candidate.reading.end_lsn
    return Audit(
        listed=summarized.changes,
        until_lsn=summarized.until_lsn,
        known_lsns=[ends[max(number, last_read)] for number in range(len(ends))],
        is_exact=is_exact,
    )


def _has_hashes(backup: KnownBackup, seed: int) -> bool:
    stored = backup.stored
    if not backup.record or backup.record.hash_seed != seed:
        return False
    return MAP_COPY_NAME in stored.items if stored.is_encrypted else stored.map_pointer is not None


def _can_be_read(backup: Backup, *, may_read: bool) -> bool:
    return backup.is_plain or (may_read and not backup.is_encrypted)


class _Gathering:
    """Fetches several maps at once into temporary files, so that a distant store costs few round trips."""

    def __init__(self, plan: Plan, server: Server, hashes: ChainHashes) -> None:
        self._plan = plan
        self._server = server
        self._hashes = hashes

    def add(self, chain: list[KnownBackup]) -> None:
        nonce = self._nonce() if any(backup.stored.is_encrypted for backup in chain) else b""
        for start in range(0, len(chain), MAPS_AT_ONCE):
            with ExitStack() as stack:
                some = [
                    (backup, stack.enter_context(tempfile.TemporaryFile(dir=large_files_folder())))
                    for backup in chain[start : start + MAPS_AT_ONCE]
                ]
                maps = in_parallel(chain[-1].stored.store, lambda pair: self._fetch(pair[0], pair[1], nonce), some)
                while some:
                    (backup, file), known = some.pop(0), maps.pop(0)
                    with file, backup.stored.judging():
                        self._hashes.add_backup(files_in_map(known) if known else self._by_reading(backup.stored))

    def _fetch(self, backup: KnownBackup, file: IO[bytes], nonce: bytes) -> BackupMap | None:
        if not _has_hashes(backup, self._hashes.seed):
            return None
        with backup.stored.judging():
            if backup.stored.is_encrypted:
                from bbpipe.repository.encryption.map_copy import decrypt_map

                pointer = decrypt_map(backup.stored, nonce, file)
            else:
                pointer = _copy_map(backup.stored, file)
            file.flush()
            known = BackupMap(lambda offset, length: os.pread(file.fileno(), length, offset), pointer)
        if known.seed != self._hashes.seed:
            raise backup.stored.damage("its map has another seed than its record gives")
        return known

    def _by_reading(self, backup: Backup) -> Iterator[HashedFile]:
        self._plan.notice(f"{backup.store.location} has no hashes of its pages, so all of it was read")
        with backup.looking() as files:
            yield from files_by_reading(files, self._hashes.seed)

    def _nonce(self) -> bytes:
        from bbpipe.server import nonce

        plan, system_id = self._plan, self._server.cluster.system_id
        if found := nonce.nonce_at_hand(self._server, plan.pgdata):
            return found
        source = plan.job.source
        found = nonce.nonce_from_base_backup(
            choose_server(plan), source.max_rate, plan.notice, fast_checkpoint=source.checkpoint == "fast"
        )
        said = "the key to the encrypted parent's hashes is in pg_control, and it took a whole base backup to get that"
        hint = "to spare that, let the role execute pg_read_binary_file"
        try:
            nonce.remember(found, system_id)
            plan.notice(f"{said}; it is kept in {nonce.memo_path(system_id)}")
        except OSError as error:
            plan.warn(f"{said}; {nonce.memo_path(system_id)} cannot keep it: {error.strerror}", hint)
        return found


def _copy_map(backup: Backup, file: IO[bytes]) -> MapPointer:
    pointer, archive = backup.map_pointer, backup.archives[MAIN].file
    assert pointer
    stop = min(archive.size, pointer.offset + pointer.stored_bytes)
    file.writelines(archive.chunks(pointer.offset, stop, backup.store.good_read_bytes))
    return replace(pointer, offset=0)
