"""Findings, and the one table that says what each of them means to each command."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum

from bbpipe.pipeline.errors import BbpipeError, Choice, DamageError, Problem, RunError


class Code(StrEnum):
    """docs/recovery.md says when each one arises."""

    UNREACHABLE = "unreachable"
    WAL_GAP = "wal-gap"
    WAL_DAMAGED = "wal-damaged"
    WAL_LEFT_OUT = "wal-left-out"
    WAL_UNSEEN = "wal-unseen"
    ARCHIVE_BEHIND = "archive-behind"
    ARCHIVER_STUCK = "archiver-stuck"
    ARCHIVER_DOWN = "archiver-down"
    SERVER_UNSEEN = "server-unseen"
    FOREIGN_WAL = "foreign-wal"
    RIVAL_TIMELINE = "rival-timeline"
    OLD_TIMELINE = "old-timeline"
    RIVAL_BACKUP = "rival-backup"
    OTHER_CLUSTER = "other-cluster"
    UNSEEN_BACKUPS = "unseen-backups"
    BACKUP_PASSED_OVER = "backup-passed-over"
    DAMAGED_BACKUP = "damaged-backup"
    DAMAGED_PAGES = "damaged-pages"
    MAY_LACK_ROWS = "may-lack-rows"
    MISSED_PAGES = "missed-pages"
    CLOCK_SET_BACK = "clock-set-back"
    NEW_TABLESPACE = "new-tablespace"
    UNCHECKED_TARGET = "unchecked-target"
    NO_MANIFEST = "no-manifest"
    STALE_SOURCE = "stale-source"
    MISSING_FILES = "missing-files"
    UNCHECKED_LINKS = "unchecked-links"
    SHARED_FOLDER = "shared-folder"
    MAY_BE_RUNNING = "may-be-running"
    UNARCHIVED_WAL = "unarchived-wal"
    UNPROVED_WAL = "unproved-wal"
    NO_CONDITIONAL_WRITES = "no-conditional-writes"
    PLAIN_TEXT = "plain-text"
    UNENCRYPTED = "unencrypted"
    ALREADY_RUNNING = "already-running"
    LAST_BACKUP = "last-backup"


class Asker(IntEnum):
    """A column of the table."""

    COPY = 0
    """restore, and every other job that writes a copy."""
    DRILL = 1
    VERIFY = 2
    STATUS = 3
    LIST = 4
    EXPIRE = 5
    """expire, and remove."""


class Verdict(Enum):
    NOTHING = "nothing"
    NOTICE = "notice"
    REFUSAL = "refusal"
    """The command stops before it changes anything. `expire` leaves that cluster's backups and WAL as they are."""
    ALARM = "alarm"
    """The command does all its work, and then fails."""


_, NOTICE, REFUSE, ALARM = Verdict.NOTHING, Verdict.NOTICE, Verdict.REFUSAL, Verdict.ALARM

# Whatever in a place refuses the plain restore also fails a drill and `status`. The other refusals depend on the host,
# or on what else the job asks for.
# fmt: off
MEANINGS: Mapping[Code, tuple[Verdict, ...]] = {
    #                         copy    drill   verify  status  list    expire
    Code.UNREACHABLE:        (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.WAL_GAP:            (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.WAL_DAMAGED:        (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.WAL_LEFT_OUT:       (NOTICE, NOTICE, _,      _,      _,      _),
    Code.WAL_UNSEEN:         (_,      _,      _,      ALARM,  _,      _),
    Code.ARCHIVE_BEHIND:     (NOTICE, ALARM,  NOTICE, ALARM,  NOTICE, _),
    Code.ARCHIVER_STUCK:     (_,      _,      _,      ALARM,  _,      _),
    Code.ARCHIVER_DOWN:      (_,      _,      _,      ALARM,  _,      _),
    Code.SERVER_UNSEEN:      (_,      _,      _,      ALARM,  _,      _),
    Code.FOREIGN_WAL:        (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, REFUSE),
    Code.RIVAL_TIMELINE:     (REFUSE, REFUSE, NOTICE, ALARM,  NOTICE, REFUSE),
    Code.OLD_TIMELINE:       (NOTICE, NOTICE, _,      NOTICE, _,      _),
    Code.RIVAL_BACKUP:       (REFUSE, REFUSE, NOTICE, ALARM,  NOTICE, _),
    Code.OTHER_CLUSTER:      (REFUSE, REFUSE, NOTICE, ALARM,  NOTICE, NOTICE),
    Code.UNSEEN_BACKUPS:     (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, NOTICE),
    Code.BACKUP_PASSED_OVER: (NOTICE, ALARM,  ALARM,  ALARM,  NOTICE, _),
    Code.DAMAGED_BACKUP:     (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.DAMAGED_PAGES:      (REFUSE, ALARM,  ALARM,  ALARM,  NOTICE, _),
    Code.MAY_LACK_ROWS:      (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.MISSED_PAGES:       (NOTICE, _,      _,      _,      _,      _),
    Code.CLOCK_SET_BACK:     (REFUSE, REFUSE, _,      _,      _,      _),
    Code.NEW_TABLESPACE:     (REFUSE, _,      _,      NOTICE, NOTICE, _),
    Code.UNCHECKED_TARGET:   (REFUSE, REFUSE, _,      _,      _,      _),
    Code.NO_MANIFEST:        (REFUSE, REFUSE, ALARM,  ALARM,  NOTICE, _),
    Code.STALE_SOURCE:       (REFUSE, _,      _,      _,      _,      _),
    Code.MISSING_FILES:      (REFUSE, REFUSE, _,      _,      _,      _),
    Code.UNCHECKED_LINKS:    (REFUSE, _,      _,      _,      _,      _),
    Code.SHARED_FOLDER:      (REFUSE, _,      _,      _,      _,      _),
    Code.MAY_BE_RUNNING:     (REFUSE, _,      _,      _,      _,      _),
    Code.UNARCHIVED_WAL:     (REFUSE, _,      _,      _,      _,      _),
    Code.UNPROVED_WAL:       (REFUSE, _,      _,      _,      _,      _),
    Code.NO_CONDITIONAL_WRITES: (REFUSE, _,   _,      _,      _,      _),
    Code.ALREADY_RUNNING:    (REFUSE, _,      _,      _,      _,      _),
    Code.UNENCRYPTED:        (REFUSE, REFUSE, ALARM,  _,      _,      _),
    Code.PLAIN_TEXT:         (REFUSE, _,      _,      _,      _,      _),
    Code.LAST_BACKUP:        (_,      _,      _,      _,      _,      REFUSE),
}
# fmt: on
_DAMAGE = (Code.WAL_DAMAGED, Code.DAMAGED_BACKUP, Code.DAMAGED_PAGES)


@dataclass(frozen=True)
class Finding:
    code: Code
    message: str
    hint: str | None = None
    if_accepted: str | None = None
    """What `--accept` gives, in words that can follow "to". Without this, the finding cannot be accepted."""
    facts: Mapping[str, str | int | None] = field(default_factory=dict)
    choices: Sequence[Choice] = ()
    """The other ways on."""

    def with_choice(self, choice: Choice) -> "Finding":
        return replace(self, choices=[*self.choices, choice])

    def problem(self, *, with_choices: bool) -> Problem:
        choices = list(self.choices)
        if self.if_accepted and self.if_accepted not in [each.outcome for each in choices]:
            choices.append(Choice(self.if_accepted, {"source.accept": self.code.value}))
        return Problem(self.message, self.hint, self.code.value, dict(self.facts), choices if with_choices else [])


class Blocked(Exception):
    """Ends a search for a recovery. It becomes a finding, and never leaves the model."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass
class Weighed:
    notices: list[Problem] = field(default_factory=list)
    refusals: list[Problem] = field(default_factory=list)
    alarms: list[Problem] = field(default_factory=list)

    def raise_refusals(self) -> None:
        error: type[BbpipeError] = DamageError if any(each.code in _DAMAGE for each in self.refusals) else RunError
        error.raise_for(self.refusals)


def weigh(findings: Iterable[Finding], asker: Asker, accepted: Collection[str] = ()) -> Weighed:
    """Sort findings by what they mean to a command. One that the user has accepted is only a notice."""
    weighed, accepted = Weighed(), {code.strip().lower() for code in accepted}
    for finding in findings:
        verdict = MEANINGS[finding.code][asker]
        is_accepted = finding.code in accepted and (finding.if_accepted or verdict is ALARM)
        if verdict is NOTICE or (is_accepted and verdict is not Verdict.NOTHING):
            weighed.notices.append(finding.problem(with_choices=False))
        elif verdict is REFUSE:
            weighed.refusals.append(finding.problem(with_choices=True))
        elif verdict is ALARM:
            weighed.alarms.append(finding.problem(with_choices=False))
    return weighed


def unknown_codes(accepted: Iterable[str]) -> Iterator[Problem]:
    for code in accepted:
        if code.strip().lower() not in MEANINGS:
            yield Problem(f'"{code[:40]}" is not the code of a finding', f"accept one of {', '.join(Code)}")
