"""Configuration files read as the server reads them, and its warnings are understood in any language."""

import codecs
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgconf.draft import Draft
from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgformats.backup_warnings import may_be_about_pages, skipped_path
from bbpipe.pgformats.folders import holds_data
from bbpipe.pgformats.settings import Include, format_setting, parse_settings, read_configuration
from bbpipe.pgformats.wire import Message, ServerReport, encode_report, parse_report

NAMES = st.sampled_from(["a", "_b2", "Recovery_Target", "my.own"])
VALUES = (st.binary() | st.text("'\\\n\r#= n1").map(str.encode)).map(lambda raw: os.fsdecode(raw.replace(b"\0", b"")))


def pairs(content):
    return [(setting.spelling, setting.value) for setting in parse_settings(content, b"file")]


@given(st.lists(st.tuples(NAMES, VALUES)), st.sampled_from([b"\n", b"\r\n", b" # it's 'x'\n\n"]), st.booleans())
def test_written_settings_read_back_however_they_are_saved(settings, line_end, has_mark):
    content = b"".join(format_setting(name, value)[:-1] + line_end for name, value in settings)
    assert pairs(codecs.BOM_UTF8 + content if has_mark else content) == settings


@given(st.lists(st.sampled_from([b"a", b" ", b"=", b"'", b"\\", b"#", b"\n", b"\r", b"7", codecs.BOM_UTF8, b"b 1\n"])))
def test_commenting_out_takes_away_just_those_lines(pieces):
    content = b"".join(pieces)
    settings = list(parse_settings(content, b"file"))
    draft = Draft(SimpleNamespace(read=lambda path: content), None, lambda path: True)
    draft.drop(settings[::2])
    assert list(parse_settings(draft.read(b"file"), b"file")) == settings[1::2]


def test_configuration_reads_as_the_server_reads_it(new_cluster):
    source = new_cluster()
    files = {
        "postgresql.auto.conf": "my.last = 1\r\nINCLUDE_DIR 'conf.d/'\r\ninclude_if_exists = 'absent'\r\nmy.end=2",
        "conf.d/b.conf": "my.bare a/b:c-d.e#x\nmy.Case='it''s \\'#\\101\\t\\q\\\\' # 'no'\ninclude '../more/c'",
        "conf.d/B.conf": "\t my.number=-1.5e3\nmy.empty''\n#my.comment = 1\nmy.unit 5MB",
        "conf.d/.hidden.conf": "my.hidden = 1",
        "conf.d/other.txt": "my.other = 1",
        "more/c": "my.nested = 'é'",
    }
    for name, text in files.items():
        (source.datadir / name).parent.mkdir(exist_ok=True)
        (source.datadir / name).write_bytes(text.encode())
    configuration = read_configuration(DirectoryFiles(bytes(source.datadir)))
    theirs = source.sql("SELECT name, setting, sourceline FROM pg_file_settings ORDER BY seqno")
    assert [(each.spelling, each.value, each.line_index + 1) for each in configuration.settings] == theirs
    assert (len(theirs) > 20, configuration.unread, configuration.outside) == (True, [], [])


def test_includes_that_loop_are_absent_or_lie_outside(tmp_path):
    lines = ["include 'postgresql.conf'", "include_dir 'gone'", "include '../x.conf'", f"include '{tmp_path}/in'"]
    (tmp_path / "postgresql.conf").write_text("\n".join(lines))
    (tmp_path / "in").write_text("a = 1")
    configuration = read_configuration(DirectoryFiles(bytes(tmp_path)), bytes(tmp_path))
    assert [(each.name, each.file) for each in configuration.settings] == [("a", b"in")]
    assert (configuration.unread, configuration.outside) == ([Include(b"gone", True)], [Include(b"../x.conf", False)])


def warning(message="", source_file="basebackup.c", routine="sendDir", sqlstate="01000"):
    sent = encode_report(ServerReport(False, "WARNUNG", sqlstate, message, None, None, source_file, routine))
    return parse_report(Message(sent[:1], sent[5:]))


@pytest.mark.parametrize(
    "wording",
    [
        "überspringe besondere Datei »{}«",
        "ignore le fichier spécial « {} »",
        'スペシャルファイル"{}"をスキップしています',
        '"{}" 특수 파일을 건너뜀',
        "omitiendo el archivo especial \\xab{}\\xbb",
    ],
)
def test_skipped_data_is_told_from_other_files_in_any_language(wording):
    def is_data(path):
        skipped = skipped_path(warning(wording.format(path)))
        return skipped is not None and holds_data(skipped)

    data = ["./base", "./base/5", "./base/5/1259_vm.1", "./global", "./pg_xact", "./pg_multixact/members/0000"]
    data += ["/mnt/é x./base/PG_18_202506291/5", "pg_tblspc/16390/PG_17_202406281/5/16400", "./pg_tblspc"]
    others = ["./log", "./server.crt", "./base backup", "./base/5/notes", "./old/base/5", "./é./base2", "./pg_stat"]
    others += ["/mnt/PG_18_202506291/README", "./old/PG_18_202506291/5"]
    assert [path for path in data + others if is_data(path)] == data


@pytest.mark.parametrize(
    ("report", "is_suspect"),
    [
        (warning(routine="sendFile"), True),
        (warning(routine="read_file_data_into_buffer"), True),
        (warning(routine="some_later_name"), True),
        (warning(source_file="", routine=""), True),
        (warning(source_file="md.c", routine="mdread", sqlstate="XX001"), True),
        (warning(), False),
        (warning(source_file="xlog.c", routine="do_pg_backup_stop"), False),
        (warning(source_file="", routine="", sqlstate="00000"), False),
    ],
)
def test_warning_is_about_pages_unless_known_not_to_be(report, is_suspect):
    assert may_be_about_pages(report) == is_suspect
