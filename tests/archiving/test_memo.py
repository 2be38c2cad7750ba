"""The memo says which place an archiver has written to."""

import time
from concurrent.futures import ThreadPoolExecutor

from bbpipe.plan.intake import archive_to_write
from bbpipe.repository.encryption.keyring import NO_KEYS
from bbpipe.repository.marker import mark, read_marker
from bbpipe.repository.stores.folder import Folder
from bbpipe.repository.wal.memo import Memo


def test_first_segments_side_by_side_leave_the_id_of_the_place(monkeypatch, tmp_path):
    def mark_slowly(place):
        time.sleep(0.2)
        mark(place)

    monkeypatch.setattr("bbpipe.repository.wal.archive.mark", mark_slowly)
    place, own_folder = Folder(str(tmp_path / "place")), str(tmp_path / "own")
    place.make()
    archive = archive_to_write(place, 1, NO_KEYS, [], own_folder)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(archive.note_stored, [f"00000001{number:016X}" for number in range(1, 5)]))
    assert Memo(own_folder, place.location, 1).place.place_id == read_marker(place).id
