"""All that exists in one history: the servers, the backups and the unfinished copies, and a log of what happened."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from harness.account import make_server_dir
from harness.azure import AzureServer
from harness.command import Result, Running, run_to_end
from harness.postgres import Postgres, find_postgres
from harness.s3 import S3Server
from histories.archive import Archive
from histories.clock import clock_environment
from histories.keys import Keys
from histories.places import COLD_OBJECTS, Place, Remote, Trouble, Volume
from histories.processes import Offspring
from histories.server import DATA, TABLESPACE, Moment, Rows, Server, copy_folder
from histories.witness import Promise, Witness

SMALL_JOB = ("--json", "--set=io.memory=8MiB")


class Count(Enum):
    """What histories have exercised. A run that passes means little if one of these stays at zero."""

    COPIES = "copies checked"
    INCREMENTALS = "incrementals"
    COMPARED = "incrementals by comparing"
    STRANGERS = "of those, on a parent that was no ancestor"
    AUDITS = "audits of the WAL summaries"
    MERGES = "merges"
    ON_MERGED = "incrementals on a merged backup"
    UNPROVEN = "named parents accepted without evidence"
    OVER_SQL = "copies over several connections"
    IN_PAGES = "backups compressed with pages"
    RESUMES = "resumes that kept files"
    REFRESHES = "refreshes that kept files"
    DELTA_REFRESHES = "deltas from a server"
    DELTA_RESTORES = "deltas from a backup"
    RECOVERIES = "recoveries to a moment"
    PLAIN_RESTORES = "recoveries to the archive's end"
    AGREEMENTS = "times that status, list and restore agreed"
    TAKEOVERS = "copies that took over and archived on"
    BYSTANDERS = "copies that left the archive alone"
    FED = "standbys fed from the archive"
    PREPARED = "copies with prepared transactions"
    UPGRADES = "upgrades"
    SPOILED = "recoveries beside unreadable objects"
    REFUSALS = "refusals"
    WAYS_ON = "printed commands that worked"
    EXPIRED = "backups expired"
    CALENDARS = "expiries by the calendar"
    PINS = "pins set or ended"
    REMOVED = "backups removed one by one"
    TROUBLES = "times of trouble in the store"
    FAILED_REQUESTS = "requests that the relay disturbed"
    PROMISES = "acknowledgements found true"
    ENCRYPTED = "WAL objects decrypted"
    KEY_CHANGES = "changes of keys"
    FAILOVERS = "failovers beside the archivers"
    KILLED = "workers and services killed"
    LOST_SLOTS = "replication slots invalidated"
    TROUBLED_RECOVERIES = "recoveries that began in trouble"


@dataclass(frozen=True)
class Setup:
    """What all the histories of a run share."""

    postgres: Postgres
    program: Path
    template: Path
    omitted_steps: frozenset[str] = frozenset()
    """The names of steps that are never chosen."""
    has_sql_source: bool = True
    """False for a program from before that source, and so before deltas and the WAL archive."""
    has_pages: bool = True
    """False for a program from before that compression."""
    has_upkeep: bool = True
    """False for a program from before comparing, merging, calendar rules, pins and `remove`."""
    stores: tuple[S3Server, AzureServer] | None = None
    """With these, a seed gives a history of the other family: one whose store has trouble."""


@dataclass(eq=False)
class Backup:
    """The truth about a backup that exited with 0."""

    location: str
    parent: "Backup | None"
    possible_rows: Sequence[Rows]
    """There are several only if the source was written to while the backup was ending."""
    start_position: int
    end: Moment
    """A server that has been through this moment descends from the backup."""
    past: Sequence[Moment]
    """What a server that is restored from it has been through."""
    lsns: tuple[str, str]
    """The start and the end, as reported."""
    timeline: int
    has_checksums: bool
    tablespace: Path
    postmaster_pid: int
    parent_is_ancestor: bool
    parent_is_unproven: bool
    """The parent was named, and bbpipe warned that nothing shows it to be an ancestor."""
    started_seconds: float
    """By a clock that is right."""
    is_compared: bool = False
    is_merged: bool = False
    is_checked: bool = False
    is_pinned: bool = False
    may_stand_alone: bool = False
    """Whether `expire` was free to remove the WAL after it."""

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def chain(self) -> list["Backup"]:
        """From its full backup to itself."""
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def trusted_chain(self) -> list["Backup"]:
        """Those on whose pages it relies without having compared them, and itself."""
        return [*self.parent.trusted_chain, self] if self.parent and not self.is_compared else [self]

    @property
    def is_doubtful(self) -> bool:
        return any(each.parent_is_unproven for each in self.trusted_chain)

    @property
    def may_be_wrong(self) -> bool:
        """The user named a parent that was no ancestor, and was warned."""
        return any(each.parent_is_unproven and not each.parent_is_ancestor for each in self.trusted_chain)


@dataclass(frozen=True)
class BrokenClone:
    folder: Path
    options: Sequence[str]
    end: Moment
    """None of its files is newer than this."""


@dataclass(frozen=True)
class Service:
    """A `bbpipe archive` that is meant to run all the time."""

    running: Running
    earlier_flushes: int
    """How many the witness had counted when it started."""


class World:
    """`cleanup` stops the servers. All choices come from `random`, so a seed gives the same steps each time."""

    def __init__(self, setup: Setup, seed: int, home: Path, cleanup: ExitStack) -> None:
        self.postgres = setup.postgres
        self.program = setup.program
        self.omitted_steps = setup.omitted_steps
        self.has_sql_source = setup.has_sql_source
        self.has_pages = setup.has_pages
        self.has_upkeep = setup.has_upkeep
        self.stores = setup.stores
        self.home = home
        self.random = random.Random(seed)
        self.side_random = random.Random(f"side {seed}")
        """For choices among things whose number depends on timing, which would otherwise change all later steps."""
        self.compression_random = random.Random(f"compression {seed}")
        """So that a seed has the same steps for a program that lacks a compression."""
        self.log: list[str] = []
        self.tally: Counter[Count] = Counter()
        self.cleanup = cleanup
        self._numbers = itertools.count(1)

        self.place = Place(make_server_dir(home / "backups"))
        self.keys = Keys(home)
        self.servers: list[Server] = []
        """All that there have been."""
        self.backups: list[Backup] = []
        """Those that have not expired, in the order in which they were taken."""
        self.snapshot: Server | None = None
        """A copy of a primary's files, on which no server has run yet."""
        self.broken_clone: BrokenClone | None = None
        self.standby: Server | None = None
        """If it runs, it follows the primary. If not, it may be of any past."""
        self.has_tablespace = False
        self.bbpipe_days_ahead = 0
        self.days_passed = 0
        """How far all clocks have been moved on together."""
        self.calendar: dict[str, int] = {}
        """The calendar rules of the last expiry, such as {"monthly": 2}."""
        self.is_calendar_remembered = False
        """Whether the place had a marker at the last expiry."""
        self.archive = Archive()
        self.fed_standby: Server | None = None
        """It is stopped, and has no primary to stream from."""
        self.former_backups: list[Backup] = []
        """Those of the cluster from before pg_upgrade."""
        self.has_spoiled_backup = False
        self.has_lost_history = False
        """Whether a primary has been replaced by one that lacks some of its past, behind bbpipe's back."""
        self.has_had_wrong_clock = False

        self.trouble: Trouble | None = None
        self.past_troubles: set[str] = set()
        self.troubled_backups: list[Backup] = []
        """Those that exited with 0 while the store had trouble."""
        self.has_failed_backup = False
        """Whether the last attempt at a backup has failed."""
        self.service: Service | None = None
        self.kept_promises: set[Promise] = set()
        self.offspring: Offspring | None = None
        self.witness: Witness | None = None
        self._expects_trouble = False
        if setup.stores:
            self._furnish(setup.stores, seed)

        folder = self.new_folder("server")
        copy_folder(setup.template, folder)
        self.primary = self.new_server(folder, [Moment({})], has_checksums=False, copied_at=0)
        self.newest_stored = self.primary.past[0]
        """The commit that made the rows which a backup or the archive has taken last."""

    def _furnish(self, stores: tuple[S3Server, AzureServer], seed: int) -> None:
        """Settles the place, the keys and the ways of archiving. Any 36 seeds in a row have every mix of them."""
        if server := [None, *stores][seed % 3]:
            self.place = Remote(server, seed, self.cleanup)
        else:
            self.place = Volume(self.home, self.random.choice(["", "db1"]), self.cleanup)
        self.say(f"the place is {self.place}")

        self.keys.has_plain_past, self.keys.may_change = seed % 2 == 0, seed % 4 >= 2
        if not self.keys.has_plain_past:
            self.keys.add(self.home / "key", tells_archivers=True)
            self.keys.last_plain_segment = ""

        way = (seed + seed // 3) % 3
        self.archive.is_pushed, self.archive.is_streamed = way != 1, way != 0
        self.archive.mode = self.random.choice(["on", "always"])
        self.witness = Witness(self.home, lambda: self.primary.cluster.port, self.cleanup)
        self.offspring = Offspring(self.cleanup)

    @property
    def has_summaries(self) -> bool:
        return self.postgres.major >= 17

    @property
    def has_incrementals(self) -> bool:
        return self.has_summaries or self.has_upkeep

    @property
    def all_backups(self) -> list[Backup]:
        return [*self.former_backups, *self.backups]

    @property
    def has_cold_objects(self) -> bool:
        """No backup can be restored then, and so neither could one that built on it."""
        return bool(self.trouble and self.trouble.name == COLD_OBJECTS.name)

    @property
    def full_backups(self) -> list[Backup]:
        return [backup for backup in self.backups if not backup.parent]

    @property
    def running_standby(self) -> Server | None:
        return self.standby if self.standby and self.standby.is_running else None

    @property
    def stopped_standby(self) -> Server | None:
        return self.standby if self.standby and not self.standby.is_running else None

    def lacks_last_backup(self, server: Server) -> bool:
        """Whether the backup that was taken last holds something that never happened to that server."""
        return not server.descends_from(self.backups[-1].end)

    def backups_that_reach(self, position: int | None = None) -> list[Backup]:
        """Those from which the archive surely leads to that position in the primary's past, or else to its own end."""
        past = self.primary.past
        if position and position >= self.archive.end_in(past):
            return []
        earlier = [backup for backup in self.backups if backup.end in past[: position and position - 1]]
        earlier = [backup for backup in earlier if not backup.may_stand_alone]
        return [backup for backup in earlier if self.archive.goes_on_from(past, backup.start_position)]

    def note_stored(self, past: Sequence[Moment]) -> None:
        """The place has taken the last of these moments. That may be no news, if a backup is ahead of the archive."""
        if self.newest_stored not in self.primary.past[len(past) :]:
            self.newest_stored = next(moment for moment in past if moment.rows is past[-1].rows)

    def check_options(self, backup: Backup | None = None) -> list[str]:
        """What the restore of a copy that is only to be checked must say."""
        options = ["--no-archive"] if self.archive.is_pushed else []
        if backup and backup.is_doubtful and self.has_sql_source:
            options.append("--accept=may-lack-rows")
        return options

    def begin_trouble(self, trouble: Trouble) -> None:
        self.say(f"the store has {trouble}")
        self.trouble = trouble
        self.past_troubles.add(trouble.name)
        self.tally[Count.TROUBLES] += 1
        self.place.disturb(trouble)

    def end_trouble(self) -> None:
        if self.trouble:
            self.say("the trouble ends")
            self.place.calm()
            self.trouble = None

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """The block's commands soon give up on the store, as those do that start in trouble. Others allow for load."""
        self._expects_trouble = True
        try:
            yield
        finally:
            self._expects_trouble = False

    def say(self, text: str) -> None:
        self.log.append(text.replace(f"{self.home}/", ""))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def new_number(self) -> int:
        return next(self._numbers)

    def new_folder(self, kind: str) -> Path:
        return make_server_dir(self.home / f"{kind}{self.new_number()}")

    def new_server(self, folder: Path, past: Sequence[Moment], *, has_checksums: bool, copied_at: int) -> Server:
        postgres = find_postgres(int((folder / DATA / "PG_VERSION").read_text()))
        server = Server(postgres, folder, past, has_checksums=has_checksums, copied_at=copied_at)
        server.environment, server.days_passed = self._environment("server"), self.days_passed
        self.servers.append(server)
        self.cleanup.callback(server.close)
        return server

    def _environment(self, account: str) -> dict[str, str]:
        """What bbpipe remembers on a host is of one history, and of one account."""
        return {**self.place.environment, "XDG_STATE_HOME": str(self.home / f"state-of-{account}")}

    def tablespace_options(self, old: Path, folder: Path) -> list[str]:
        """What sends the tablespace of a copy into that copy's own folder."""
        return ["-T", f"{old}={folder / TABLESPACE}"] if self.has_tablespace else []

    def words_for(self, command: str, *args: object) -> list[str]:
        impatience = self.place.impatience if self.trouble or self._expects_trouble else []
        return [command, *map(str, args), *self.keys.options_for(command), *impatience, *SMALL_JOB]

    def start_bbpipe(self, command: str, *args: object) -> Running:
        words = self.words_for(command, *args)
        return Running(*words, program=self.program, env=self._begin_command(words))

    def run_command(self, words: Sequence[str], timeout_seconds: float) -> Result:
        return run_to_end(*words, timeout_seconds=timeout_seconds, program=self.program, env=self._begin_command(words))

    def _begin_command(self, words: Sequence[str]) -> dict[str, str]:
        """Logs the command, and gives its environment."""
        self.say(" ".join(["$ bbpipe", *(word for word in words if word not in SMALL_JOB)]))
        return {**self._environment("jobs"), **clock_environment(self.days_passed + self.bbpipe_days_ahead)}
