"""An archive that is written to. Before each object, it settles whether this is the right place, and the keys."""

import math
import threading
import time
from collections.abc import Collection
from contextlib import nullcontext, suppress

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, DamageError, RunError, UsageError
from bbpipe.repository.conditional_writes import ConditionalWrites
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.place import PlainTextGuard, is_newest_wal_encrypted, look_seconds, share_recipients
from bbpipe.repository.marker import MARKER_NAME, Marker, read_marker
from bbpipe.repository.stores.base import RemoteStore, Store, Turn
from bbpipe.repository.wal.archive import WalArchive, attempt
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.memo import Memo, PlaceMemo
from bbpipe.repository.wal.names import STORED_SEGMENT

SHARE_SECONDS = 60
"""How soon recipients are put into the marker again, if it still lacks them."""


class GuardedArchive(WalArchive):
    def __init__(
        self, place: Store, system_id: int, keyring: Keyring, memo: Memo | None, accepted: Collection[str]
    ) -> None:
        super().__init__(place, system_id, keyring)
        self._memo = memo
        self._archives = self.store.parent()
        self._plain_text = PlainTextGuard(place)
        self._conditional_writes = ConditionalWrites(place, accepted)
        self._keys = keyring
        self._marker: Marker | None = None
        self._may_write_marker = False
        self._looked_at = self._shared_at = -math.inf
        self._looking, self._recording = threading.Lock(), threading.Lock()

    @property
    def is_known(self) -> bool:
        """Whether this archiver has stored WAL here before."""
        return bool(self._memo and self._memo.place)

    def check_place(self) -> None:
        # One thread looks again early, so that the others need not wait for it.
        age_seconds, most_seconds = time.monotonic() - self._looked_at, look_seconds(self.place)
        if age_seconds >= most_seconds / 2 and self._looking.acquire(blocking=age_seconds >= most_seconds):
            try:
                if time.monotonic() - self._looked_at >= most_seconds / 2:
                    self._look()
            finally:
                self._looking.release()

    def keys_to_write(self) -> Keyring:
        self.check_place()
        if not (self._keys.encrypts or self._keys.allows_plain):
            self._plain_text.check()
        self._conditional_writes.check(self._marker)
        return self._keys

    def prepare(self) -> None:
        """The first looks at a distant store take many round trips, which can pass while a segment is compressed."""

        def look() -> None:
            # The first write meets any trouble again, and reports it.
            with suppress(BbpipeError):
                self.keys_to_write()

        if isinstance(self.place, RemoteStore):
            threading.Thread(target=look, name="first look", daemon=True).start()

    def note_stored(self, name: str) -> None:
        # The memo takes the marker's id, so no thread may record it while another is still making the marker.
        with self._recording:
            if not self._marker:
                super().note_stored(name)
            if self._memo and (stored := STORED_SEGMENT.fullmatch(name)):
                self._record(self._memo, stored["segment"])

    def _put(self, folder: str, name: str, content: bytes, turn: Turn = nullcontext) -> bool:
        if not self._conditional_writes.check(self._marker) and name in self.items_in(folder, name):
            return False
        return super()._put(folder, name, content, turn)

    def _record(self, memo: Memo, segment: str) -> None:
        if memo.recipients != self._keys.recipients:
            memo.record_recipients(self._keys.recipients)
        marker = self._marker if memo.place else self._marker or self._read_marker()
        if not memo.place or (marker and marker.id != memo.place.place_id):
            self.place.remember_volume()
            self.store.remember_volume()
            memo.record_place(PlaceMemo(place_id=marker.id if marker else None, segment=segment))

    def _look(self) -> None:
        began, marker = time.monotonic(), self._read_marker()
        self._require_same_place(marker)
        self._marker = marker
        if self.keyring.encrypts:
            self._offer_recipients()
        elif not self.keyring.allows_plain:
            self._adopt_recipients()
        self._looked_at = began

    def _read_marker(self) -> Marker | None:
        marker = attempt(self.place, MARKER_NAME, lambda: read_marker(self.place))
        self._may_write_marker = isinstance(marker, DamageError) or not isinstance(marker, BbpipeError)
        return None if isinstance(marker, BbpipeError) else marker

    def _require_same_place(self, marker: Marker | None) -> None:
        if not (self._memo and (known := self._memo.place)):
            return
        # An expiry may have removed all of the WAL, but leaves the folder that holds the archives.
        if marker and marker.id == known.place_id and self._archives.exists():
            return
        if not ((newest := Index(self).newest()) and newest.segment >= known.segment):
            raise RunError(
                f"{self.place.location} lacks the WAL that this server has archived there, so it is not started anew",
                "check that its volume is mounted, or the store's endpoint; "
                f"to start a new archive there, remove {self._memo.path}, and then take a backup",
            )

    def _offer_recipients(self) -> None:
        """An archiver that is the first to encrypt in a place must not shut out a second one there."""
        is_first_time = self._memo is not None and not self._memo.recipients and self._looked_at == -math.inf
        is_wanted = is_first_time and not (self._marker and self._marker.recipients)
        if is_wanted and is_newest_wal_encrypted(self.place) is False:
            self._share(self.keyring.recipients)

    def _share(self, recipients: list[str]) -> None:
        """A marker that cannot be read just now may be sound, and is left alone."""
        if self.keyring.may_be_shared and self._may_write_marker and time.monotonic() > self._shared_at + SHARE_SECONDS:
            self._shared_at = time.monotonic()
            attempt(self.place, MARKER_NAME, lambda: share_recipients(self.place, recipients))

    def _adopt_recipients(self) -> None:
        """An archiver that is given no keys follows the backups. Failing that, it goes on as it last did."""
        shared = self._marker.recipients if self._marker else []
        recipients = shared or (self._memo.recipients if self._memo else [])
        if recipients and not shared:
            # Then the backups keep them current, and a standby that takes over finds them.
            self._share(recipients)
        if not recipients or recipients == self._keys.recipients:
            return
        try:
            self._keys = Keyring(recipients)
        except UsageError:
            # The marker is damaged. The guard against plain text still holds.
            return
        shown, whose = self._keys.shown_recipients, "the place's backups are" if shared else "it was before"
        hint = "give the archiver the recipients itself, since whoever can write to the place can change these"
        outlet.notice(f"WAL is encrypted to {shown}, as {whose}", hint)
