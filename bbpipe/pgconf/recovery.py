"""Gives a copy the recovery settings that its job asks for, and no recovery target of its source's.

The settings that are of use for one recovery go into its signal file, which postgresql.auto.conf includes. The server
removes that file when it is promoted, and so they go with it.
"""

import os
from collections.abc import Collection

from bbpipe.contracts.facts import PrimaryConninfo
from bbpipe.pgconf.conninfo import changed_conninfo, conninfo_options
from bbpipe.pgconf.draft import Draft
from bbpipe.pgformats.recovery import (
    PASSFILE_PATH,
    SIGNAL_FILES,
    STANDBY_SIGNAL,
    TARGET_DEFAULTS,
    RecoverySettings,
    is_for_recovery,
    is_target,
    targets_in_force,
)
from bbpipe.pgformats.settings import AUTO_CONF_PATH, Setting
from bbpipe.pipeline.context import Context


class RecoveryLines:
    """`signal_name` is the signal file with which the copy is to start, if any. `asked` may be added to."""

    def __init__(self, draft: Draft, recovery: RecoverySettings, signal_name: bytes | None, context: Context) -> None:
        self._draft = draft
        self._context = context
        self.signal_name = signal_name
        self.asked: dict[str, str] = {}
        conninfo = context.latest(PrimaryConninfo) if recovery.standby else None
        self._follows_source = conninfo is not None
        if conninfo:
            self.asked["primary_conninfo"] = conninfo.text
            if recovery.slot:
                self.asked["primary_slot_name"] = recovery.slot
        self.asked |= {name.lower(): value for name, value in recovery.settings.items()}

    @property
    def _asks_for_target(self) -> bool:
        return not self.asked.keys().isdisjoint(TARGET_DEFAULTS)

    def drop_inherited_targets(self) -> None:
        if dropped := self._drop_targets(in_files=(AUTO_CONF_PATH, *SIGNAL_FILES)):
            self._context.notice(f"the copy does not inherit the source's {_listed(dropped)}")
        if self.signal_name and self._draft.configuration.is_partial:
            self._draft.override(TARGET_DEFAULTS)
        includes = self._draft.signal_includes()
        self._draft.drop(each for each in includes if self._draft.read(os.fsencode(each.value)) is None)

    def drop_own_targets(self, *, even_unasked: bool) -> None:
        """For a standby that is being refreshed. It keeps its targets unless the job has others, or `even_unasked`."""
        if not (self._asks_for_target or even_unasked):
            return
        dropped = self._drop_targets(in_files=SIGNAL_FILES)
        if dropped and self._asks_for_target:
            self._context.notice(f"target.recovery takes the place of the standby's {_listed(dropped)}")
        elif dropped:
            self._context.notice(f"the standby loses its {_listed(dropped)}")
        if even_unasked and self._draft.configuration.may_lie_elsewhere:
            self._draft.override(TARGET_DEFAULTS)

    def write(self) -> str | None:
        """Return the password of the asked primary_conninfo, if it has one. That is for a file at PASSFILE_PATH."""
        settings, password = dict(self.asked), None
        if self._follows_source and self._draft.configuration.value("primary_slot_name"):
            # That replication slot is on another server, or is another standby's.
            settings.setdefault("primary_slot_name", "")
        if "primary_conninfo" in settings:
            self.erase_old_passwords()
            settings["primary_conninfo"], password = self._without_password(settings["primary_conninfo"])
        passing = {name: value for name, value in settings.items() if self._goes_at_promotion(name)}
        self._draft.override({name: value for name, value in settings.items() if name not in passing})
        if self.signal_name:
            self._draft.append(passing, self.signal_name)
        if self.signal_name and passing:
            # The include comes last, so that the signal file overrides every other.
            self._draft.drop(self._draft.signal_includes())
            self._draft.append({"include_if_exists": self.signal_name.decode()})
        return password

    def write_verbatim(self) -> None:
        """Add the settings as pg_basebackup adds its own: as they are, to postgresql.auto.conf."""
        if self._asks_for_target:
            self.drop_inherited_targets()
        if self.asked:
            self._draft.append(self.asked)
        if self.signal_name:
            self._draft.append({}, self.signal_name)

    def erase_old_passwords(self) -> None:
        """For a primary_conninfo that is about to be overridden, and would else stay in every backup of the copy."""
        settings = self._draft.configuration.settings
        lines = [each for each in settings if (each.file, each.name) == (AUTO_CONF_PATH, "primary_conninfo")]
        self._draft.drop((each for each in lines if conninfo_options(each.value).get("password")), are_secret=True)

    def _goes_at_promotion(self, name: str) -> bool:
        """A standby has the way to its primary where tools and people look for it."""
        if self.signal_name == STANDBY_SIGNAL:
            return name in TARGET_DEFAULTS
        return bool(self.signal_name) and is_for_recovery(name)

    def _without_password(self, conninfo: str) -> tuple[str, str | None]:
        if not (password := conninfo_options(conninfo).get("password")):
            return conninfo, None
        if "\n" in password or "\r" in password:
            self._context.warn(
                "the standby does not get the password, since a password file cannot hold its line break",
                "give it to the standby's server in PGPASSWORD",
            )
            return changed_conninfo(conninfo, password=""), None
        return changed_conninfo(conninfo, password="", passfile=PASSFILE_PATH.decode()), password

    def _drop_targets(self, in_files: Collection[bytes]) -> list[Setting]:
        """A recovery target in those files becomes a comment. One in any other is overridden with its default."""
        draft = self._draft
        settings = draft.configuration.settings
        dropped = [each for each in settings if each.file in in_files and draft.may_edit(each.file) and is_target(each)]
        draft.drop(dropped)
        overridden = targets_in_force(draft.configuration.settings)
        draft.override({each.spelling: TARGET_DEFAULTS[each.name] for each in overridden})
        return [*overridden, *dropped]


def _listed(settings: list[Setting]) -> str:
    return ", ".join(dict.fromkeys(f"{each.name} (in {os.fsdecode(each.file)})" for each in settings))
