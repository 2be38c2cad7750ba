"""Fixtures and markers for every test."""

import fcntl
import itertools
import os
import shutil
import signal
import sys
from collections import Counter, deque
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import Cancelled
from bbpipe.pipeline.meters import Meter
from harness.account import make_server_dir, scratch_dir, start_removal
from harness.age import AgeKey
from harness.azure import azure_server, find_azurite
from harness.backlog import make_twins
from harness.checkout import CHECKOUT
from harness.cluster import Cluster
from harness.command import PRELOAD_VARIABLE
from harness.marks import marking_server
from harness.postgres import DEFAULT_MAJOR, find_postgres, forget_callers_servers
from harness.s3 import find_minio, find_weed, minio_server, s3_server
from harness.warm import WARM_STARTS
from packager.programs import run

MARKERS = [
    "root: needs root",
    "pg(min_major): needs at least this PostgreSQL version",
    "modern_compression: needs a PostgreSQL that was built with lz4 and zstd",
    "needs(*programs): needs these programs on PATH",
    "slow: runs with --group slow, as in CI, and when tests are chosen by name",
    "sampled: has many cases, of which half count as slow",
    "on_demand(group): runs only with --group GROUP",
]
GROUPS = ["slow", "callers", "cuts", "faults", "histories", "large", "mutants", "packages", "soak"]
RUN_FOLDER_VARIABLE = "BBPIPE_TEST_RUN_FOLDER"
"""Names a folder that all the workers of a run share."""

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


class Remover:
    """Removing synced files mostly waits for the disk, so the next test starts meanwhile."""

    def __init__(self):
        self._pending = deque()

    def remove(self, path):
        self._pending.append(start_removal(path))
        self.wait(most_pending=4)

    def wait(self, most_pending=0):
        while len(self._pending) > most_pending:
            assert self._pending.popleft().wait() == 0


REMOVER = Remover()


def pytest_sessionfinish():
    WARM_STARTS.close()
    REMOVER.wait()


def pytest_addoption(parser):
    parser.addoption("--using", metavar="FIXTURE", help="run only the tests that use this fixture, such as s3")
    parser.addoption("--group", action="append", default=[], choices=GROUPS, help="also run this group of tests")
    parser.addoption("--only-groups", action="store_true", help="leave out the quick tests, which are in no group")
    parser.addoption("--cold", action="store_true", help="start every command the ordinary way, and none by a fork")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    forget_callers_servers()
    # A sanitizer is for bbpipe alone. PostgreSQL hangs under it.
    if preload := os.environ.pop("LD_PRELOAD", None):
        os.environ[PRELOAD_VARIABLE] = preload
    # Under nohup or a shell's &, these are ignored, and bbpipe would rightly go on ignoring them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # Else each worker of each run would rewrite the assertions of every test file anew.
    sys.dont_write_bytecode = False
    if not hasattr(config, "workerinput"):
        cleanup = ExitStack()
        config.add_cleanup(cleanup.close)
        os.environ[RUN_FOLDER_VARIABLE] = str(cleanup.enter_context(scratch_dir()))
    WARM_STARTS.open(make_server_dir(Path(os.environ[RUN_FOLDER_VARIABLE], "cold-starts")))


def pytest_collection_modifyitems(config, items):
    groups, later_cases = set(config.getoption("group")), Counter()
    if config.args_source is config.ArgsSource.ARGS or any(map(config.getoption, ("keyword", "markexpr", "using"))):
        groups.add("slow")

    def groups_of(item):
        if on_demand := {mark.args[0] for mark in item.iter_markers("on_demand")}:
            assert on_demand <= set(GROUPS), f"{item.nodeid} is in a group that nobody can ask for"
            return on_demand
        if item.get_closest_marker("sampled"):
            # Counting bits, unlike taking every other case, varies each of a test's parameters. The last case is quick.
            later_cases[item.function] += 1
            if (later_cases[item.function] - 1).bit_count() % 2:
                return {"slow"}
        return {"slow"} if item.get_closest_marker("slow") else set()

    def is_wanted(item):
        if (fixture := config.getoption("using")) and fixture not in item.fixturenames:
            return False
        # It is no skip that a test for a version later than the default one does not run by default.
        if any(mark.args[0] > max(DEFAULT_MAJOR, find_postgres().major) for mark in item.iter_markers("pg")):
            return False
        own = groups_of(item)
        return own <= groups if own else not config.getoption("only_groups")

    wanted = {item for item in reversed(items) if is_wanted(item)}
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


def pytest_runtest_setup(item):
    WARM_STARTS.is_allowed = not item.config.getoption("cold")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    for mark in item.iter_markers("pg"):
        [min_major] = [*mark.args, *mark.kwargs.values()]
        if find_postgres().major < min_major:
            pytest.skip(f"needs PostgreSQL {min_major} or later; set BBPIPE_TEST_PG={min_major}")
    if item.get_closest_marker("modern_compression") and not find_postgres().has_modern_compression:
        pytest.skip("needs PostgreSQL 15 or later, built with lz4 and zstd")
    for mark in item.iter_markers("needs"):
        if missing := [program for program in mark.args if not shutil.which(program)]:
            pytest.skip(f"needs {', '.join(missing)}")


def refuse_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI may skip nothing. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skip_in_ci((yield))


@pytest.fixture(scope="session")
def postgres():
    return find_postgres()


@pytest.fixture
def workdir():
    """An empty directory on a real disk, owned by the server's account."""
    with scratch_dir(remove=REMOVER.remove) as path:
        yield path


@pytest.fixture(scope="session")
def primary(postgres):
    """A server with pgbench tables that all tests share, so leave it as you found it."""
    with scratch_dir() as path, Cluster.create(postgres, path / "primary") as cluster:
        cluster.pgbench_init(2)
        yield cluster


@pytest.fixture(scope="session")
def s3(request):
    """A real S3 server with an empty bucket. `s3.place()` gives a new prefix, and `s3.env` the way in.

    It is SeaweedFS, or MinIO with BBPIPE_TEST_S3=minio.
    """
    return request.getfixturevalue(os.environ.get("BBPIPE_TEST_S3", "seaweedfs"))


def served(find, serve, name):
    if not find():
        pytest.skip(f"needs {name}, which tools/test installs where micromamba or conda exists")
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs():
    yield from served(find_weed, s3_server, "SeaweedFS")


@pytest.fixture(scope="session")
def minio():
    yield from served(find_minio, minio_server, "MinIO")


@pytest.fixture(scope="session")
def az():
    """Azurite with an empty container, to be used as `s3` is."""
    yield from served(find_azurite, azure_server, "Azurite")


@pytest.fixture
def use_store_env(monkeypatch):
    """Gives the test's own process a store's variables. Clients are cached, so none may come from or go to another."""
    from bbpipe.repository.stores.azure_service import azure_service_for
    from bbpipe.repository.stores.s3_service import service_for

    def forget_clients():
        service_for.cache_clear()
        azure_service_for.cache_clear()

    def use(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        forget_clients()

    yield use
    forget_clients()


@pytest.fixture(scope="session")
def keys():
    """Three unrelated age keys."""
    if not shutil.which("age-keygen"):
        pytest.skip("needs age")
    with scratch_dir() as home:
        yield [AgeKey.generate(home / f"key{number}.txt") for number in range(3)]


@pytest.fixture(scope="session")
def wheel():
    """The wheel, which only the first worker that needs it builds."""
    folder = make_server_dir(Path(os.environ[RUN_FOLDER_VARIABLE], "wheel"))
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            run(CHECKOUT / "tools/build-wheel", "--output", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def key(keys):
    return keys[0]


@pytest.fixture
def new_cluster(postgres, workdir):
    """Makes running servers with the options of `Cluster.create`; `.adopt(datadir)` starts one on a copy."""
    # Depending on workdir makes servers stop before the copies that they run on are removed.
    with scratch_dir(remove=REMOVER.remove) as home, ExitStack() as running:
        paths = (home / f"cluster{number}" for number in itertools.count(1))

        def create(path=None, **options):
            return running.enter_context(Cluster.create(postgres, path or next(paths), **options))

        def adopt(datadir, **options):
            return running.enter_context(Cluster.adopt(postgres, datadir, **options))

        create.adopt = adopt
        yield create


@pytest.fixture
def place(workdir):
    return make_server_dir(workdir / "place")


@pytest.fixture
def server(new_cluster, place):
    """A server that archives its WAL into `place`."""
    return marking_server(new_cluster, place)


@pytest.fixture(scope="session")
def twins(postgres):
    with scratch_dir() as home:
        yield make_twins(postgres, home)


@pytest.fixture
def backlog(twins, workdir):
    return twins[0].copy_to(workdir / "data")


class LoneContext:
    """Stands in for a stage's context where a ring or a sink is tested without a supervisor."""

    name = "lone"

    def __init__(self):
        self.is_cancelled = False
        self.facts, self.notices = [], []
        self.blocked_seconds = self.starved_seconds = 0
        self.meter = Meter()

    def check(self):
        if self.is_cancelled:
            raise Cancelled

    def blocked(self, seconds):
        self.blocked_seconds += seconds
        self.check()

    def starved(self, seconds):
        self.starved_seconds += seconds
        self.check()

    def post(self, fact):
        self.facts.append(fact)

    def notice(self, text):
        self.notices.append(text)

    def result_of(self, future):
        return future.result()

    def guard(self, work):
        work()

    timed = Context.timed


@pytest.fixture
def context():
    return LoneContext()
