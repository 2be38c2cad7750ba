"""Holds the place of a tar backup with a claim, in any store, and clears away what killed runs have left there."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from bbpipe.contracts.facts import Claiming, SlotInherited, SlotIntent, SlotLeft, TenureSlot, TenureTaken
from bbpipe.contracts.tenure import Fate, Leftover, Tenure
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, as_expected, spell
from bbpipe.pipeline.files import busy
from bbpipe.pipeline.messages import Facts, Notice, RunEnded
from bbpipe.repository.backup import Backup
from bbpipe.repository.claim import Claim, put_claim, read_claim, release_claim, remove_if_claimed_by, remove_unfinished
from bbpipe.repository.names import STORED_MANIFEST_NAME
from bbpipe.repository.series import folders_of_series, remove_empty_folders
from bbpipe.repository.stores.base import Store


@dataclass
class Claimant(Tenure):
    """A run that is about to claim a place."""

    store: Store
    claim: Claim
    expects_slot: bool
    """The job names a replication slot, so a `SlotIntent` will come."""

    def left_slots(self) -> list[TenureSlot]:
        return [slot for claim in self._abandoned().values() if (slot := _slot_in(claim))]

    def fate(self, facts: Facts) -> Fate:
        return Fate.GOES if facts.latest(TenureTaken) or facts.latest(SlotInherited) else Fate.UNTOUCHED

    def check(self, context: Context) -> bool:
        """True if the place holds what a killed run has left. It raises if another claim is in the way."""
        if self.expects_slot and (slot := context.wait(SlotIntent).slot):
            self.claim = replace(self.claim, slot=slot.name, system_id=slot.system_id)
        store, items = self.store, self.store.items() if self.store.exists() else {}
        if items.keys().isdisjoint(store.claim_names) or STORED_MANIFEST_NAME in items:
            return False
        claim, discard = read_claim(store), f"`bbpipe discard {store.location}"
        if not claim or claim.is_alive(store) is not False:
            hint = f"if no run is writing it, remove it with {discard}`"
            raise RunError(f"{store.location} is not empty: it holds an unfinished backup", hint)
        if not self._may_remove(claim):
            hint = f"name it again with {spell('wal.slot')}, or remove both with {discard} --dsn DSN`"
            raise RunError(f'a killed run into {store.location} made replication slot "{claim.slot}"', hint)
        return True

    def remove_abandoned(self, context: Context) -> None:
        for store, claim in self._abandoned().items():
            try:
                if self._may_remove(claim) and remove_if_claimed_by(store, claim):
                    if claim.slot:
                        context.post(SlotInherited())
                    context.notice(f"removed the unfinished backup that a killed run had left in {store.location}")
            except (RunError, OSError) as error:
                if store is self.store:
                    raise
                cause = as_expected(error, "clean-up", context.debug)
                context.warn(f"what a killed run has left in {store.location} stays: {cause.message}", cause.hint)
            if store is not self.store:
                remove_empty_folders(store)

    def take(self, context: Context) -> None:
        """Put the claim in place. The caller posts `TenureTaken` once it has done its own part."""
        context.post(Claiming())
        put_claim(self.store, self.claim)

    def release(self) -> None:
        release_claim(self.store)

    def stays_for_slot(self, facts: Facts, tell: Callable[[Notice], None], *, keep_failed: bool) -> bool:
        """For the clean-up: whether the claim must stay as the trace of a replication slot. It tells the user so."""
        # Files that are left to the user lose their claim in any case, or the next run would remove them.
        if (
            keep_failed
            or facts.posted(RunEnded).keeps_files
            or not (facts.latest(SlotLeft) and facts.latest(TenureTaken))
        ):
            return False
        where, slot = self.store.location, facts.posted(SlotIntent).slot
        assert slot
        hint = f"run the same command to take it over, or `bbpipe discard {where} --dsn DSN` to drop it"
        tell(Notice("notice", f'{where} keeps a record of replication slot "{slot.name}"', hint))
        return True

    def holds_place(self, facts: Facts) -> bool:
        """For the clean-up: whether this run's claim went in. Its stage may have died before it could say so."""
        return bool(facts.latest(TenureTaken) or (facts.latest(Claiming) and self.is_in_place()))

    def is_in_place(self) -> bool:
        """Whether the claim that lies there now is this run's."""
        claim = read_claim(self.store)
        return claim is not None and claim.token == self.claim.token

    def _may_remove(self, claim: Claim) -> bool:
        """A claim is the only trace of its replication slot, so it stays unless this run takes that over."""
        return _slot_in(claim) in (None, _slot_in(self.claim))

    def _abandoned(self) -> dict[Store, Claim]:
        """What killed runs have left here, and in the neighbours that are this job's to look after."""
        found, series = {}, self.claim.series
        for store, is_mine in self._places().items():
            with suppress(RunError):
                claim = read_claim(store)
                if claim and (is_mine or claim.series == series) and claim.is_alive(store) is False:
                    found[store] = claim
        return found

    def _places(self) -> dict[Store, bool]:
        """For each place, whether any dead claim in it counts. Otherwise only one of the same series does."""
        places: dict[str, tuple[Store, bool]] = {}
        # The keys, or this user, may reach no further than the place itself.
        with suppress(RunError):
            if series := self.claim.series:
                places |= {each.location: (each, False) for each in folders_of_series(self.store, series)}
            places |= {each.location: (each, True) for each in self.store.parent().folders_with_uploads()}
        return dict((places | {self.store.location: (self.store, True)}).values())


def leftover_backup(store: Store) -> Leftover:
    """The unfinished tar backup in that place. It raises if there is none, or if its run is seen to be alive."""
    backup, claim = Backup.find(store), read_claim(store)
    if not backup or backup.is_plain or backup.manifest or backup.is_finished:
        raise RunError(f"{store.location} holds no unfinished copy", "check the path; nothing was removed")
    if claim and claim.is_alive(store):
        raise busy(store.location)
    return Leftover(_slot_in(claim) if claim else None, partial(remove_unfinished, store))


def lost_archive(location: str, name: str) -> RunError:
    return RunError(
        f"{name} was removed from {location}, or changed there, while the backup was being written",
        "look for a clean-up job or a lifecycle rule that reaches that place, and run again",
    )


def _slot_in(claim: Claim) -> TenureSlot | None:
    return TenureSlot(claim.slot, claim.system_id) if claim.slot else None
