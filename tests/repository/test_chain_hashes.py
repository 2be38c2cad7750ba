"""The hashes that a chain adds up to, against a model that keeps each file as a list."""

import random
from array import array

import pytest

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.repository.chain_hashes import ChainHashes, HashedFile

PATHS = [b"base/5/%d" % number for number in range(1, 7)]


@pytest.mark.parametrize("seed", range(20))
def test_files_that_shrink_grow_go_and_come_back(seed, tmp_path):
    chance, chain, model = random.Random(seed), ChainHashes(1, str(tmp_path)), {}
    for backup in range(1, 9):
        files, older, model = [], model, {}
        for path in chance.sample(PATHS, chance.randint(3, 6)):
            length = chance.choice([len(older.get(path, ())), chance.randrange(12)])
            is_whole = path not in older or chance.random() < 0.2
            blocks = range(length) if is_whole else sorted(chance.sample(range(14), chance.choice([0, 0, 1, 4])))
            values = [chance.getrandbits(64) for _ in blocks]
            header = None if is_whole else IncrementalHeader(length, blocks)
            files.append(HashedFile(path, header, array("Q", values).tobytes()))
            pages = dict(enumerate(older.get(path, [])[:length])) | {
                block: (value, backup) for block, value in zip(blocks, values, strict=True)
            }
            model[path] = [pages.get(block, (0, 0)) for block in range(max([length, *(each + 1 for each in blocks)]))]
        chain.add_backup(files)
        for path in PATHS:
            if known := chain.find(path):
                pages = range(known.pages)
                found = list(zip(array("Q", chain.hashes(known, pages)), chain.origins(known, pages), strict=True))
                assert found == model[path]
            else:
                assert path not in model


def test_incremental_file_whose_whole_file_has_gone_is_refused(tmp_path):
    chain = ChainHashes(1, str(tmp_path))
    chain.add_backup([HashedFile(PATHS[0], None, bytes(8))])
    chain.add_backup([])
    with pytest.raises(FormatError, match="no earlier backup"):
        chain.add_backup([HashedFile(PATHS[0], IncrementalHeader(1, []), b"")])
