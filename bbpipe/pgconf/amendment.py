"""Decides what a data directory's configuration becomes, by what the directory is for."""

import os
from collections.abc import Iterator
from enum import Enum, auto
from hashlib import sha256

from bbpipe.pgconf.archiving import SourceArchive, is_archiving
from bbpipe.pgconf.conninfo import changed_conninfo, conninfo_options
from bbpipe.pgconf.draft import Draft
from bbpipe.pgconf.paths import cut_written_paths, redirect_paths
from bbpipe.pgconf.recovery import RecoveryLines
from bbpipe.pgconf.ties import Rule, Tie, rules_of
from bbpipe.pgconf.wal_call import find_wal_call
from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.recovery import PASSFILE_PATH, RECOVERY_SIGNAL, STANDBY_SIGNAL, RecoverySettings
from bbpipe.pgformats.settings import is_true
from bbpipe.pgformats.versions import OLDEST, VERSIONS
from bbpipe.pgformats.wal.events import LIMITS
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import spell

COPY_NAME = "bbpipe_copy"
"""The application_name of a standby that would otherwise pass for its source."""
_WORKERS = "max_logical_replication_workers"
_SUBSCRIPTIONS_PATH = b"global/6100"


class Purpose(Enum):
    BACKUP = auto()
    """It keeps its source's configuration, for whoever restores it."""
    REPLACEMENT = auto()
    SEPARATE = auto()
    """It never takes over from its source, even if it is a standby."""
    UNSAID = auto()
    """A standby may take over at a promotion. Any other copy is separate."""


class Amendment:
    """Call one of the two public methods. Each returns the password that belongs into PASSFILE_PATH, if any."""

    def __init__(
        self,
        draft: Draft,
        purpose: Purpose,
        recovery: RecoverySettings,
        archive: SourceArchive | None,
        context: Context,
    ) -> None:
        self._draft = draft
        self._purpose = purpose
        self._archive = archive
        self._context = context
        self._is_asked_to_follow = recovery.standby
        signal_name = recovery.signal_name
        if draft.read(STANDBY_SIGNAL) is not None:
            signal_name = STANDBY_SIGNAL
        elif not signal_name and draft.read(RECOVERY_SIGNAL) is not None:
            signal_name = RECOVERY_SIGNAL
        self._is_standby = signal_name == STANDBY_SIGNAL
        self._recovery = RecoveryLines(draft, recovery, signal_name, context)
        self._asked = self._recovery.asked
        version = (draft.read(b"PG_VERSION") or b"").strip()
        self._major = int(version) if version.isdigit() else OLDEST.major

    def make_copy(self) -> str | None:
        if self._is_standby and not self._is_asked_to_follow:
            self._context.notice("the source is a standby, so the copy will start as one, following the same primary")
        if self._purpose is Purpose.BACKUP:
            self._recovery.write_verbatim()
            return None
        if redirected := list(dict.fromkeys(redirect_paths(self._draft, self._major))):
            self._context.notice(f"the copy has its own files in place of the source's for {', '.join(redirected)}")
        if self._purpose is Purpose.REPLACEMENT or self._may_take_over:
            self._draft.take_back(self._remark)
        if self._purpose is Purpose.REPLACEMENT:
            self._take_over()
        else:
            self._cut_ties()
        self._recovery.drop_inherited_targets()
        if self._is_standby:
            self._read_archive(keeps_other=False)
            self._warn_of_lost_password()
        return self._recovery.write()

    def refresh_standby(self, control: ControlFile, *, drops_targets: bool) -> str | None:
        """For a standby with its own configuration. `control` is its new pg_control."""
        if self._purpose is Purpose.SEPARATE:
            self._cut(Tie.DUTY)
        if drops_targets and self._has_trigger_file():
            self._asked["promote_trigger_file"] = ""
            self._context.notice("the standby loses its promote_trigger_file, since that file would promote it")
        self._raise_limits(control)
        self._recovery.drop_own_targets(even_unasked=drops_targets)
        self._read_archive(keeps_other=True)
        return self._recovery.write()

    @property
    def _may_take_over(self) -> bool:
        return self._is_standby and self._purpose is Purpose.UNSAID

    @property
    def _remark(self) -> bytes:
        """It marks the lines that cut a tie, and names the backup that the copy is of.

        A copy on which no server has run is that backup still. Whatever is restored from it can have the ties back.
        """
        label = self._draft.read(LABEL_PATH) or b""
        return b" # cut for a copy of backup " + sha256(label).hexdigest()[:16].encode()

    def _value(self, name: str, default: str = "") -> str:
        return self._draft.configuration.value(name, default)

    def _take_over(self) -> None:
        if self._is_standby:
            return
        if not self._recovery.signal_name and (self._archive or is_archiving(self._value("archive_mode"))):
            # On its source's timeline, its segments would have the names of those that the source has archived since.
            readable = self._archive and not self._archive.lacks_identity and self._archive.restore_command
            self._recovery.signal_name = RECOVERY_SIGNAL
            self._asked |= {"restore_command": readable or "false", "hot_standby": "off"}
            # The archive's highest timeline may be a stray one.
            self._asked["recovery_target_timeline"] = "current"
        if self._recovery.signal_name and self._value("archive_cleanup_command"):
            # At each restartpoint of the recovery, it would remove WAL that the backups need.
            self._asked.setdefault("archive_cleanup_command", "")
        if self._value("synchronous_standby_names"):
            self._context.notice("the copy keeps synchronous_standby_names, so its commits will wait for a standby")
        self._say_if_archive_is_left()

    def _say_if_archive_is_left(self) -> None:
        """The backup may be older than the server's archive_command, or may come from a second place."""
        fetch = find_wal_call(self._asked.get("restore_command", ""), "fetch")
        if not fetch or self._draft.configuration.is_partial:
            return
        mode, command = (self._asked.get(name, self._value(name)) for name in ("archive_mode", "archive_command"))
        push = find_wal_call(command, "push")
        if not (is_archiving(mode) and (command or self._value("archive_library"))):
            self._context.notice(
                f"the copy's configuration does not archive into {fetch.place}; before it takes writes, set that up "
                "or start `bbpipe archive`, or else take a new backup afterwards"
            )
        elif push and push.location != fetch.location:
            self._context.notice(
                f"the copy recovers from {fetch.place}, but will archive into {push.place}; if that is another place "
                "with later WAL, restore from there, or else change archive_command before the start"
            )

    def _cut_ties(self) -> None:
        cut = [*cut_written_paths(self._draft, self._major), *self._cut(Tie.POSSESSION)]
        if not self._may_take_over:
            cut += self._cut(Tie.DUTY)
        if not self._is_standby:
            cut += self._cut(Tie.UPSTREAM)
        else:
            cut += self._tame_standby()
        if _WORKERS in cut:
            cut.remove(_WORKERS)
            # The file is empty until the first subscription is made. WAL that is yet to be replayed may make one.
            if self._draft.read(_SUBSCRIPTIONS_PATH) != b"":
                self._context.notice(
                    f"the copy runs no subscriptions ({_WORKERS} = 0), since they would take the source's changes; "
                    f"if the source is gone for good, use {spell('target.replace')}"
                )
        if cut:
            self._context.notice(f"the copy does not replace its source, so it does not inherit {', '.join(cut)}")

    def _cut(self, tie: Tie) -> list[str]:
        """Return the settings that were seen to tie the copy. Where some files are unread, all are overridden."""
        rules = {name: rule for name, rule in rules_of(tie, major=self._major).items() if not self._needs(name)}
        tying = [name for name, rule in rules.items() if self._ties(name, rule)]
        if "primary_conninfo" in tying:
            self._recovery.erase_old_passwords()
        # The source may have archive_mode on its command line.
        unseen = ["archive_mode"] if self._purpose is Purpose.SEPARATE else []
        names = (name for name in rules if name in (*tying, *unseen) or self._draft.configuration.is_partial)
        self._draft.override({name: rules[name].harmless for name in names}, self._remark)
        return tying

    def _needs(self, name: str) -> bool:
        """Whether the job relies on the inherited value."""
        if name == "archive_mode":
            return "archive_command" in self._asked and self._purpose is not Purpose.SEPARATE
        if name == "restore_command":
            return bool(self._recovery.signal_name) and name not in self._asked
        return name in self._asked and (self._is_standby or name == "archive_command")

    def _ties(self, name: str, rule: Rule) -> bool:
        value = self._value(name, rule.default or rule.harmless)
        return is_archiving(value) if rule.harmless == "off" else value != rule.harmless

    def _tame_standby(self) -> Iterator[str]:
        """Cut what only a standby uses, and yield the settings that change."""
        is_always = self._value("archive_mode").lower() == "always" and "archive_command" not in self._asked
        # bbpipe-wal lets several servers archive the same segment. Another command may overwrite it, or jam.
        if is_always and not find_wal_call(self._value("archive_command"), "push"):
            self._draft.override({"archive_mode": "on"})
            yield "archive_mode = always"
        if is_true(self._value("sync_replication_slots")) and not self._asked.get("primary_slot_name"):
            self._draft.override({"sync_replication_slots": "off"})
            yield "sync_replication_slots"
        # The primary would count the copy as the synchronous standby of that name.
        conninfo = self._asked.get("primary_conninfo", self._value("primary_conninfo"))
        options = conninfo_options(conninfo)
        if "primary_conninfo" in self._asked:
            poses = not (self._may_take_over or options.get("application_name")) and self._value("cluster_name")
        else:
            poses = options.get("application_name") or self._value("cluster_name")
        if options and poses:
            self._asked["primary_conninfo"] = changed_conninfo(conninfo, application_name=COPY_NAME)
            yield "its name as a standby"

    def _read_archive(self, *, keeps_other: bool) -> None:
        """A standby that cannot see the archive's history files may be promoted to a timeline that is taken."""
        archive, present = self._archive, self._value("restore_command")
        if not (archive and archive.restore_command) or "restore_command" in self._asked or (present and keeps_other):
            return
        old, new = (find_wal_call(command, "fetch") for command in (present, archive.restore_command))
        if old and new and old.place == new.place and archive.lacks_identity:
            return
        self._asked["restore_command"] = archive.restore_command
        if archive.lacks_identity:
            self._context.notice("if the source's archive is encrypted, the standby needs --identity to read it")

    def _warn_of_lost_password(self) -> None:
        conninfo = self._asked.get("primary_conninfo") or self._value("primary_conninfo")
        if PASSFILE_PATH.decode() in conninfo and self._draft.read(PASSFILE_PATH) is None:
            self._context.warn(
                f"the source has its password in {PASSFILE_PATH.decode()}, which no copy takes",
                "copy that file yourself, or give the copy a primary_conninfo of its own",
            )

    def _has_trigger_file(self) -> bool:
        trigger, home = self._value("promote_trigger_file"), self._draft.configuration.home or b""
        return bool(trigger) and os.path.exists(os.path.join(home, os.fsencode(trigger)))

    def _raise_limits(self, control: ControlFile) -> None:
        """A standby does not start with lower limits than its primary's."""
        defaults = (100, 8, 10, 0, VERSIONS[control.major].default_locks)
        low = {
            name: str(getattr(control, name))
            for name, default in zip(LIMITS, defaults, strict=True)
            if (value := self._value(name, str(default))).isdecimal() and int(value) < getattr(control, name)
        }
        if low and not self._draft.configuration.may_lie_elsewhere:
            self._draft.override(low)
            listed = ", ".join(f"{name} = {value}" for name, value in low.items())
            self._context.notice(f"the standby gets its primary's limits, without which it would not start: {listed}")
