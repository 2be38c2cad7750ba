"""The packed state of a journal is what its records say."""

from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.workdir.journal_format import Dropped, Kept, State, TaskDone
from bbpipe.workdir.kept import HighWater, KeptFile

PATHS = st.sampled_from([b"base/1/1", b"base/1/11", b"base/11/1", b"global/1", b"\xff"])
FILES = st.builds(
    KeptFile, PATHS, st.integers(0, 1 << 62), st.sampled_from(["none", "sha512"]), st.binary(), st.integers(0, 300)
)
WATERS = st.sampled_from([None, HighWater(WalPoint(1, 9), ()), HighWater(WalPoint(2, 9), ((1, 5),))])
RECORDS = st.one_of(
    st.builds(Kept, WATERS, st.lists(FILES, max_size=3)),
    st.builds(Dropped, PATHS),
    st.builds(TaskDone, st.sampled_from([b"a", b"b"]), st.lists(PATHS, max_size=2)),
)


@given(st.lists(RECORDS, max_size=12))
def test_each_file_keeps_its_latest_entry_and_high_water(records):
    state, compacted, files, tasks = State(), State(), {}, {}
    for record in records:
        state.apply(record)
        match record:
            case Kept(water, batch):
                files |= {file.path: (file, water) for file in batch}
            case Dropped(path):
                files.pop(path, None)
            case TaskDone(key, paths):
                tasks[key] = paths
    for record in state.items():
        compacted.apply(record)
    for each in (state, compacted):
        assert {file.path: (file, water) for file, water in each.kept.with_high_waters()} == files
        assert dict(each.kept) == {path: file for path, (file, _) in files.items()}
        assert each.kept.high_waters == {water for _, water in files.values()}
        assert each.kept.size_bytes == sum(file.size for file, _ in files.values())
        assert [each.paths_of_task(key) for key in (b"a", b"b")] == [tasks.get(b"a"), tasks.get(b"b")]
