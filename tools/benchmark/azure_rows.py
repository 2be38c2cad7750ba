"""The row for an Azure store that is as far away, and as narrow, as the distant S3."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from azure.storage.blob import BlobBlock

from bbpipe.repository.stores.transfer import content_md5
from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_size
from benchmark.clone_rows import plain_dsn
from benchmark.distant_rows import CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS
from benchmark.finding import LIMIT_SHARE, Finding
from benchmark.timing import Run, Series, timed_call
from harness.azure import AzureServer, azure_server
from harness.narrow import narrowed

BLOCK_BYTES, CONNECTIONS = 8 << 20, 32


def _upload(route: AzureServer, place: str, size: int) -> None:
    blob, block = route.blob(place, "bare"), os.urandom(BLOCK_BYTES)
    ids = [f"{number:06d}" for number in range(-(-size // BLOCK_BYTES))]
    # Given no MD5, Azurite computes a CRC in JavaScript, which would make this three times as slow.
    headers = {"Content-MD5": content_md5(block)}
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(lambda block_id: blob.stage_block(block_id, block, headers=dict(headers)), ids))
    blob.commit_block_list(list(map(BlobBlock, ids)))


def _download(route: AzureServer, place: str, sizes: dict[str, int]) -> None:
    def get(name: str, offset: int) -> int:
        return sum(map(len, route.blob(place, name).download_blob(offset, BLOCK_BYTES).chunks()))

    ranges = [(name, offset) for name, size in sizes.items() for offset in range(0, size, BLOCK_BYTES)]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        assert sum(pool.map(lambda each: get(*each), ranges)) == sum(sizes.values())


def distant(bench: Bench) -> Iterator[Finding]:
    """Azurite over HTTP, where bbpipe also sends each block's MD5. Azurite takes more of the cores than bbpipe does.

    The bare transfer is Microsoft's client, from and into memory. It reads no server, and neither checks nor writes.
    """

    def back_up() -> Run:
        run = bbpipe("backup", plain_dsn(source), place := store.place(), env=route.env)
        check_size(source, bbpipe("verify", place, env=store.env).output["bytes"])
        return run

    def restore() -> Run:
        run = bbpipe("restore", stored, bench.out, env=route.env)
        check_directory(source, bench.out)
        return run

    with (
        azure_server() as store,
        narrowed(store.port, CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
        bench.server(datasets.shop(bench.orders // 2)) as source,
    ):
        route, stored = AzureServer(port), store.place()
        bbpipe("backup", plain_dsn(source), stored, env=store.env)
        sizes = {name: store.blob(stored, name).get_blob_properties().size for name in store.keys(stored)}
        contenders = {
            "backup": back_up,
            "upload": lambda: timed_call(partial(_upload, route, store.place(), sum(sizes.values()))),
            "restore": restore,
            "download": lambda: timed_call(partial(_download, route, stored, sizes)),
        }
        backup, upload, restored, download = bench.race(contenders, warm=source.datadir).values()
    yield _finding("back up to", backup, "upload", upload)
    yield _finding("restore from", restored, "download", download)


def _finding(job: str, ours: Series, transfer: str, bare: Series) -> Finding:
    share, work = (
        bare.seconds / ours.seconds,
        f"{job} a distant Azure at {CAP_BYTES_PER_SECOND / 1e6:g} MB/s a connection",
    )
    return Finding(
        work, str(ours), f"bare {transfer} {bare}", f"{share:.0%}", f"{LIMIT_SHARE:.0%}", share >= LIMIT_SHARE
    )
