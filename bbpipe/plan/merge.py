"""Settles, before a merge is planned, whether one is due, and the defaults that follow from its chain."""

from dataclasses import dataclass

from msgspec.structs import replace

from bbpipe.config import Job, Merge
from bbpipe.pgformats.archives import MAIN
from bbpipe.pipeline.errors import DamageError, UsageError, spell_set
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.plan.backup_chain import find_chain
from bbpipe.plan.base import Plan
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.settle import settle
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.stamp import short_recipient
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.merged import is_merged_from, merged_location, merged_path
from bbpipe.repository.series import as_literal


@dataclass(frozen=True)
class NothingToMerge:
    backup: str
    reason: str


def settle_merge(job: Job) -> Job | NothingToMerge:
    """The job with its backup, target, compression and recipients named. This changes nothing."""
    keyring = keyring_of(job, reads=True)
    chain = find_chain(Plan(settle(job, 0), keyring, is_dry_run=True), with_ancestors=True)
    newest = chain[-1]
    if not (chain[1:] or job.target.path):
        return NothingToMerge(newest.location, f"{newest.location} is a full backup")
    if reason := _why_not_due(job.merge, chain):
        return NothingToMerge(newest.location, reason)
    if job.target.path:
        path = merged_path(job.target.path, newest)
    else:
        store = store_at(merged_location(newest), job)
        there = KnownBackup.of(found) if store.exists() and (found := Backup.find(store)) else None
        if there and there.is_finished and there.trouble:
            hint = f"`bbpipe remove {store.location}`, and merge again"
            raise DamageError(f"{store.location}, the earlier merge of this chain, is damaged: {there.trouble}", hint)
        if there and is_merged_from(there, newest):
            return NothingToMerge(newest.location, f"{newest.location} is merged already, into {store.location}")
        path = as_literal(store.location)
    locations = job.source.path if job.source.path[1:] else [newest.location]
    return replace(
        job,
        # A full backup that is wanted elsewhere is copied, and so keeps its identity.
        source=replace(job.source, path=locations, at=None, merge=len(chain) > 1),
        target=replace(job.target, path=path, compression=job.target.compression or _compression_of(chain)),
        # The keys of the place's WAL are for its regular backups to set.
        encryption=replace(job.encryption, recipients=_recipients(keyring, chain), share_recipients=False),
    )


def _why_not_due(limits: Merge, chain: list[KnownBackup]) -> str | None:
    if limits.now or not limits.has_limits:
        return None
    count, size = len(chain) - 1, sum(each.stored_bytes for each in chain[1:]) if limits.after_size else 0
    shortfalls = []
    if limits.after_incrementals:
        if count >= limits.after_incrementals:
            return None
        shortfalls.append(f"{count} of {limits.after_incrementals} incremental backups")
    if limits.after_size:
        if size >= limits.after_size:
            return None
        shortfalls.append(f"{format_bytes(size)} of {format_bytes(limits.after_size)}")
    return f"the chain has {' and '.join(shortfalls)}; to merge it all the same, {spell_set('merge.now')}"


def _compression_of(chain: list[KnownBackup]) -> str | None:
    """That of the newest backup which has any. No backup records its level."""
    archives = (each.stored.archives.get(MAIN) for each in reversed(chain))
    return next((each.compression for each in archives if each and each.compression), None)


def _recipients(keyring: Keyring, chain: list[KnownBackup]) -> list[str]:
    """The job's or else, if any backup is encrypted, those of the newest such one.

    A backup records only their first letters, so each must be known from its identity.
    """
    encrypted = next((each for each in reversed(chain) if each.stored.is_encrypted), None)
    if not encrypted:
        return keyring.recipients
    if not keyring.identity_paths:
        raise keyring.no_identity(encrypted.location, encrypted.recipients)
    if keyring.encrypts:
        return keyring.recipients
    known = {short_recipient(each.recipient.text): each.recipient.text for each in keyring.identities()}
    if encrypted.recipients and known.keys().isdisjoint(encrypted.recipients):
        raise keyring.no_identity(encrypted.location, encrypted.recipients)
    if not encrypted.recipients or not known.keys() >= set(encrypted.recipients):
        others = " and ".join(f"{each}..." for each in encrypted.recipients if each not in known)
        raise UsageError(
            f"{encrypted.location} is also encrypted to {others or 'others'}, who could not open the merged backup",
            "name all its recipients with --encrypt-to or encryption.recipients",
        )
    return [known[each] for each in encrypted.recipients]
