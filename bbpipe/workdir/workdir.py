"""A target directory that has a journal: what it holds from before, and what becomes of it if the run fails."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import Comparable, SlotLeft, TenureSlot, TenureTaken
from bbpipe.contracts.tenure import Fate, Leftover, Tenure
from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.errors import EXIT_DAMAGED, RunError
from bbpipe.pipeline.files import exists, read_if_present
from bbpipe.pipeline.messages import Facts, RunEnded
from bbpipe.workdir.delta.own_wal import move_aside
from bbpipe.workdir.delta.present import Present
from bbpipe.workdir.delta.replaced import Replaced
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.tree import discard, follow_move, has_paged_files, roots_of


class Approach(Enum):
    """What a run does with the files that it finds in the directory. The planner decides that once."""

    FRESH = auto()
    """There are none: the directory is empty or absent."""
    RESTARTED = auto()
    """They are all copied again."""
    RESUMED = auto()
    """Those that the state lists are kept. From a server, its WAL summaries say which of their blocks to fetch."""
    COMPARED = auto()
    """Their pages are compared with the source's."""


class Sequel(Enum):
    """How the same job goes on after a run that has failed."""

    START_OVER = auto()
    """The journal only lets it clear up, and take over the replication slot."""
    RESUME = auto()
    COMPARE = auto()


class Ending(Enum):
    """What a failed run does with the directory."""

    NOT_TAKEN = auto()
    """The run never wrote its journal. Any journal there is another run's."""
    FINISHED = auto()
    """The commit went through after all."""
    JOURNAL_GOES = auto()
    """The files stay for the user, and no later run is to touch them."""
    UNCHANGED = auto()
    """A data directory that was to be changed in place has not been changed yet."""
    KEPT = auto()
    """The files and the journal stay for the next run."""
    DISCARDED = auto()
    """Nothing is worth keeping."""


@dataclass(kw_only=True)
class Workdir(Tenure):
    """The planner opens it. The source's filters and the target's finisher then both write to its journal."""

    journal: Journal
    state: State
    """What the directory holds when the stages start. It has no roots yet if the directory is to be empty."""
    sequel: Sequel
    keep_failed: bool
    approach: Approach = Approach.FRESH
    found_control: bytes | None = None
    """The pg_control of a data directory that is about to be changed in place, as the planner saw it."""
    stale_pid: bytes | None = None
    """The postmaster.pid that a crash has left there."""
    present: Present | None = None
    """The files to compare, if this run compares pages."""
    may_come: Callable[[bytes], bool] = lambda path: True
    """Says, if this run compares pages, whether its source may bring a file that is not PostgreSQL's own."""

    @property
    def path(self) -> bytes:
        return self.journal.directory

    def take_data_directory(self, hint: str) -> None:
        """Lock a directory that is to be changed in place, and note what is there. `hint` is for one that is none."""
        if not exists(control_path := os.path.join(self.path, CONTROL_PATH)):
            raise RunError(f"{os.fsdecode(self.path)} is not a data directory: it has no global/pg_control", hint)
        self.journal.lock()
        self.found_control = read_if_present(control_path)
        names = os.listdir(self.path)
        self.state = State(roots=roots_of(self.path), mount_points=[os.path.join(self.path, name) for name in names])

    def left_slots(self) -> list[TenureSlot]:
        slot = _slot_in(self.state)
        return [slot] if slot else []

    def fate(self, facts: Facts) -> Fate:
        match self.ending(facts):
            case Ending.NOT_TAKEN:
                return Fate.UNTOUCHED
            case Ending.FINISHED | Ending.KEPT:
                return Fate.STAYS
        return Fate.GOES

    def ending(self, facts: Facts) -> Ending:
        is_recorded = facts.latest(TenureTaken) is not None
        if facts.posted(RunEnded).keeps_files or (
            is_recorded and self.keep_failed and self.sequel is Sequel.START_OVER
        ):
            return Ending.JOURNAL_GOES
        if not self.journal.exists():
            return Ending.FINISHED if is_recorded else Ending.NOT_TAKEN
        has_control = self.found_control is not None and exists(os.path.join(self.path, CONTROL_PATH))
        if has_control and not facts.latest(Roots):
            return Ending.UNCHANGED
        if self.approach is Approach.FRESH and not (is_recorded or self._is_free()):
            return Ending.NOT_TAKEN
        is_needed = self.keep_failed or self.state.is_users or facts.latest(SlotLeft) is not None
        if is_needed or self.state_after(facts).kept or self._is_worth_comparing(facts):
            return Ending.KEPT
        return Ending.DISCARDED

    def state_after(self, facts: Facts) -> State:
        """What the journal says after the failed run, less what that failure has put in doubt."""
        state = self.journal.read()
        follow_move(state, self.path)
        if facts.posted(RunEnded).exit_code == EXIT_DAMAGED:
            # The damage may be in a file that was journaled before the manifest came.
            state.forget_files()
        return state

    def _is_worth_comparing(self, facts: Facts) -> bool:
        can_compare = self.sequel is Sequel.COMPARE or self.approach is Approach.COMPARED or facts.latest(Comparable)
        if facts.posted(RunEnded).exit_code == EXIT_DAMAGED or not can_compare:
            return False
        return has_paged_files(self.state_after(facts).roots)

    def _is_free(self) -> bool:
        """Whether a journal that this run never announced is still its own: no other run has locked or filled it."""
        try:
            self.journal.lock()
        except RunError:
            return False
        return not self.journal.read().roots


def leftover_copy(directory: str) -> Leftover:
    """The unfinished copy in that directory, which is locked from here on. It raises if there is none."""
    journal = Journal(os.fsencode(os.path.abspath(directory)))
    if not journal.exists() or exists(os.path.join(journal.directory, CONTROL_PATH)):
        raise RunError(f"{directory} holds no unfinished copy", "check the path; nothing was removed")
    journal.lock()
    state = journal.read()
    follow_move(state, journal.directory)
    return Leftover(_slot_in(state), partial(remove_unfinished_copy, journal, state))


def remove_unfinished_copy(journal: Journal, state: State) -> None:
    """Remove the copy and its journal. The WAL and the user's files that a delta was to keep aside stay."""
    make_directory = partial(os.makedirs, mode=0o700, exist_ok=True)
    if state.delta and state.delta.wal_aside:
        move_aside(state.roots[WAL], state.delta.wal_aside, make_directory)
    discard(journal, state)
    if state.roots and exists(journal.directory):
        replaced = Replaced(state.roots, make_directory)
        replaced.give_back()
        replaced.settle()


def _slot_in(state: State) -> TenureSlot | None:
    if not state.slot:
        return None
    return TenureSlot(state.slot, state.origin.system_id if state.origin else None)
