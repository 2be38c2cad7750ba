"""doctor tells the truth about the host, the server, the weekly drill and the WAL's encryption."""

import shutil

import pytest

from harness.account import as_server_account, make_server_dir, server_account
from harness.archiving import pushing_to
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.images import MIB, ramfs, with_small_shm
from harness.seccomp import deny_syscall
from harness.trees import listing

EXAMPLE = CHECKOUT / "configs/clone.toml"
# Like Ubuntu 24.04, this leaves namespaces to root. The kernel refuses a user namespace to a process in a chroot.
ONLY_ROOT_GETS_NAMESPACES = ["unshare", "--mount", "sh", "-c", 'mount --rbind / "$0" && exec chroot "$0" "$@"']


@pytest.fixture
def doctor(server, place, workdir):
    """Gives the findings of one check, for a job with those lines under [encryption]."""

    def doctor(check, *lines, **how):
        job = [f'source = {{ type = "replication", dsn = "{server.dsn}" }}']
        job += [f'target = {{ type = "tar", path = "{place}/{{time}}" }}', "[encryption]", *lines]
        doctor.job.write_text("\n".join(job))
        env = {"SYSTEMD_UNIT_PATH": workdir / "units"}
        result = bbpipe("doctor", "--config", doctor.job, "--json", check=False, env=env, **how)
        [found] = [each for each in result.report["findings"] if each["check"] == check]
        return found["status"], f"{found['detail']}; {found['fix']}"

    doctor.job = workdir / "job.toml"
    return doctor


@pytest.fixture
def edit_unit(workdir):
    """The drill's timer is enabled. This gives a function that adds lines to its service, as `systemctl edit` does."""
    units = workdir / "units"
    for folder in ("timers.target.wants", "bbpipe-drill.service.d"):
        (units / folder).mkdir(parents=True)
    shutil.copy(CHECKOUT / "configs/bbpipe-drill.service", units)
    (units / "timers.target.wants/bbpipe-drill.timer").symlink_to(CHECKOUT / "configs/bbpipe-drill.timer")

    def edit_unit(*lines):
        user = f"User={server_account().pw_name}"
        (units / "bbpipe-drill.service.d/override.conf").write_text("\n".join(["[Service]", user, *lines]))

    edit_unit()
    return edit_unit


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.needs("bwrap")
def test_host_without_user_namespaces_is_found_and_root_can_drill(doctor, edit_unit, server, place, postgres, workdir):
    host = [*ONLY_ROOT_GETS_NAMESPACES, str(make_server_dir(workdir / "root"))]
    assert doctor("drill")[0] == "ok"
    for wrapper in (host, [*host, *as_server_account()]):
        status, text = doctor("drill", wrapper=wrapper)
        assert status == "problem"
        assert "User=root" in text

    bbpipe("run", "--config", doctor.job)
    drill = ["drill", "--config", doctor.job, workdir / "scratch", "--bindir", postgres.bindir]
    refused = bbpipe(*drill, wrapper=[*host, *as_server_account()], check=False)
    assert (refused.returncode, "the drill cannot start on this host" in refused.stderr) == (1, True)
    assert bbpipe("status", place, "--json", check=False).report["clusters"][0]["last_drill"] is None

    edit_unit("User=root")
    assert doctor("drill", wrapper=host)[0] == "ok"
    bbpipe(*drill, wrapper=host)
    assert bbpipe("status", place, "--json", wrapper=as_server_account()).report["clusters"][0]["last_drill"]["ok"]


@pytest.mark.root
@pytest.mark.needs("bwrap")
def test_drill_of_encrypted_backups_needs_an_identity_that_its_user_can_read(doctor, edit_unit, key, workdir):
    recipients, closed = f'recipients = "{key.recipient}"', shutil.copy(key.path, workdir / "only for root")
    status, text = doctor("drill", recipients)
    assert (status, "no identity" in text) == ("problem", True)
    status, text = doctor("drill", recipients, f'identity = "{closed}"')
    assert (status, "cannot be read" in text) == ("problem", True)
    edit_unit("User=root", "ExecStart=", f'ExecStart=/usr/bin/bbpipe drill --identity "{closed}" /var/tmp')
    assert doctor("drill", recipients)[0] == "ok"


def test_wal_is_plain_until_the_first_encrypted_backup_unless_the_archiver_may_keep_it_so(doctor, server, place, key):
    recipients = f'recipients = "{key.recipient}"'
    status, text = doctor("WAL encryption", recipients)
    assert (status, "until the first encrypted backup" in text) == ("warning", True)

    def set_command(*options):
        command = pushing_to(place, *options)["archive_command"].replace("'", "''")
        server.sql(f"ALTER SYSTEM SET archive_command = '{command}'")
        server.start()

    set_command("--set", "encryption.allow_plain=true")
    assert doctor("WAL encryption", recipients)[0] == "problem"

    set_command()
    bbpipe("run", "--config", doctor.job)
    assert doctor("WAL encryption", recipients)[0] == "ok"


def aimed(source, path):
    return ["-c", EXAMPLE, f"--set=source.dsn={source.dsn}", f"--set=target.path={path}"]


def findings(*options, **keywords):
    result = bbpipe("doctor", "--json", *options, check=False, **keywords)
    assert all(finding["fix"] or finding["status"] == "ok" for finding in result.report["findings"])
    return result.returncode, {finding["check"]: finding["status"] for finding in result.report["findings"]}


def test_doctor_on_a_good_host_and_on_bad_servers(new_cluster, workdir):
    source = new_cluster(settings={"max_wal_senders": 1})
    source.sql("CREATE ROLE plain LOGIN")
    code, found = findings("--path", workdir, "--all")
    assert (code, found["io_uring"], found["O_DIRECT"], listing(workdir)) == (0, "ok", "ok", {})
    assert {"geometry", "memlock", "shared memory", "MPTCP", "socket buffers", "congestion control"} < set(found)
    code, found = findings(*aimed(source, workdir))
    assert (code, found["WAL senders"], found["privileges"]) == (1, "problem", "ok")
    assert findings("--path", workdir, "--dsn", f"{source.dsn} user=plain")[1]["privileges"] == "problem"


@pytest.mark.root
def test_doctor_in_a_poor_container():
    with ramfs() as path:
        code, found = findings("--path", path, wrapper=[*with_small_shm(16 * MIB), *deny_syscall()])
    assert (code, found["io_uring"], found["O_DIRECT"], found["shared memory"]) == (0, "warning", "warning", "warning")


def test_doctor_counts_truly_and_keeps_to_what_matters(new_cluster):
    source = new_cluster(settings={"max_wal_senders": 7, "max_replication_slots": 5}, initdb_args=SMALL_SEGMENTS)
    source.make_standby().wait_for_catchup(source)
    source.sql("SELECT pg_create_physical_replication_slot('taken')")
    findings = {
        each["check"]: each["detail"] for each in bbpipe("doctor", "--dsn", source.dsn, "--json").report["findings"]
    }
    assert (findings["WAL senders"], findings["replication slots"]) == ("6 of 7 free", "4 of 5 free")
    assert findings.keys() - {"incrementals"} == {"shared memory", "privileges", "WAL senders", "replication slots"}


def test_doctor_sees_that_the_backups_and_the_wal_go_to_different_places(server, place):
    def checks(path):
        job = ["--set=source.type=replication", "--set=target.type=tar", f"--set=target.path={path}/{{time}}"]
        report = bbpipe("doctor", "--dsn", server.dsn, *job, "--json", check=False).report
        return {finding["check"]: finding["status"] for finding in report["findings"]}

    assert "place" not in checks(place)
    assert checks(f"{place}2")["place"] == "problem"
