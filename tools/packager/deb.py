"""Builds the Debian package: the wheel and its libraries in a virtual environment, for the system's Python."""

import gzip
import hashlib
import os
import shutil
import sys
import sysconfig
from email.utils import formatdate
from pathlib import Path
from string import Template

from bbpipe import __version__
from packager.libraries import licences, locked_requirements
from packager.manuals import completion, man_page, parsers
from packager.programs import BuildError, run

HOME = "usr/lib/bbpipe"
DOCS = "usr/share/doc/bbpipe"
UNITS = "usr/lib/systemd/system"
UNIT_SUFFIXES = (".service", ".timer", ".socket", ".path", ".target", ".slice")
# Most of the libraries are built for one version of Python, so the package depends on just that one.
PYTHON = f"python{sysconfig.get_python_version()}"
SITE_PACKAGES = f"{HOME}/lib/{PYTHON}/site-packages"
TEMPLATES = Path(__file__).parent / "debian"


def has_system_python() -> bool:
    return Path(sys.executable).resolve() == Path("/usr/bin", PYTHON)


def build_deb(source: Path, wheel: Path, scratch: Path) -> Path:
    if not has_system_python():
        raise BuildError("the package is for the distribution's own Python, 3.11 or later, but .venv has another")
    root = scratch / "root"
    _add_environment(root, source, wheel, scratch)
    _add_commands(root)
    _add_configs(root, source / "configs")
    _add_docs(root, source)
    architecture = run("dpkg", "--print-architecture").strip()
    _add_control_files(root, architecture, scratch)
    package = scratch / f"bbpipe_{__version__}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z4", "--build", root, package)
    return package


def _add_environment(root: Path, source: Path, wheel: Path, scratch: Path) -> None:
    """It must be a real virtual environment, because bbpipe starts `sys.executable`, and looks for py-spy beside it."""
    python = root / HOME / "bin/python"
    _write(root / HOME / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    _link(python, f"/usr/bin/{PYTHON}")
    libraries = locked_requirements((source / "requirements.lock").read_text(), "bbpipe[azure]")
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{libraries}{wheel} --hash=sha256:{_digest(wheel, 'sha256')}\n")
    pip = [sys.executable, "-m", "pip", "--python", str(python)]
    # Left to resolve, Debian's pip passes over the pin of a package that another needs with an extra.
    run(*pip, "install", "--no-deps", "--require-hashes", "--only-binary=:all:", "--no-compile", "-r", requirements)
    run(*pip, "check")

    _tidy_after_pip(root)
    # Bytecode that is not checked against its source's time stays valid however the files are unpacked.
    options = ["-q", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(root), "-p", "/"]
    run(sys.executable, "-m", "compileall", *options, root / SITE_PACKAGES)


def _tidy_after_pip(root: Path) -> None:
    """pip has noted where the build took place, and added the libraries' own commands, and a second changelog."""
    shutil.rmtree(root / HOME / "share")
    for path in _files(root / SITE_PACKAGES):
        path.chmod(0o644)
        if path.parent.suffix == ".dist-info" and path.name in ("RECORD", "direct_url.json"):
            path.unlink()
    for path in _files(root / HOME / "bin"):
        if not path.name.startswith(("bbpipe", "py-spy")):
            path.unlink()
        elif not _is_binary(path):
            path.write_text(f"#!/{HOME}/bin/python\n" + path.read_text().partition("\n")[2])


def _add_commands(root: Path) -> None:
    for parser in parsers():
        name = parser.prog
        # bbpipe-wal looks for its worker beside the file that the link leads to.
        _link(root / "usr/bin" / name, f"../lib/bbpipe/bin/{name}")
        _write(root / f"usr/share/man/man1/{name}.1.gz", man_page(parser))
        _write(root / f"usr/share/bash-completion/completions/{name}", completion(parser, "bash"))
        _write(root / f"usr/share/zsh/vendor-completions/_{name}", completion(parser, "zsh"))


def _add_configs(root: Path, configs: Path) -> None:
    """All are examples. The units, and their folders of drop-ins, are installed for systemd as well."""
    for path in _files(configs):
        text = path.read_text().replace("/usr/local/bin/bbpipe", "/usr/bin/bbpipe")
        _write(root / DOCS / "configs" / path.relative_to(configs), text, mode=path.stat().st_mode)
        if path.suffix in UNIT_SUFFIXES:
            _write(root / UNITS / path.name, text)
        elif path.parent.suffix == ".d" and path.parent.stem.endswith(UNIT_SUFFIXES):
            _write(root / UNITS / path.parent.name / path.name, text)


def _add_docs(root: Path, source: Path) -> None:
    """The pages and configs/ lie as they do in the source, so that the links between them hold."""
    shutil.copytree(source / "docs", root / DOCS / "docs")
    for name in ("README.md", "CHANGELOG.md"):
        shutil.copy(source / name, root / DOCS)
    shutil.copyfile(source / "bbpipe/formats/pages/unpack.py", root / DOCS / "unpack.py")
    date = formatdate(int(os.environ["SOURCE_DATE_EPOCH"]))
    _write(root / DOCS / "changelog.gz", _filled("changelog", version=__version__, date=date))
    preface = _filled("copyright", licence=(source / "LICENSE").read_text())
    _write(root / DOCS / "copyright", preface + licences(root / SITE_PACKAGES))
    _write(root / "usr/share/lintian/overrides/bbpipe", _filled("lintian-overrides"))


def _add_control_files(root: Path, architecture: str, scratch: Path) -> None:
    files = _files(root)
    sums = "".join(f"{_digest(path, 'md5')}  {path.relative_to(root)}\n" for path in files)
    _write(root / "DEBIAN/md5sums", sums)
    control = _filled(
        "control",
        version=__version__,
        architecture=architecture,
        size_kibibytes=str(sum(path.stat().st_size // 1024 + 1 for path in files)),
        depends=f"{PYTHON}, {_system_libraries(root, scratch)}",
    )
    _write(root / "DEBIAN/control", control)
    units = " ".join(sorted(path.name for path in (root / UNITS).iterdir() if path.is_file()))
    for script in ("postinst", "prerm"):
        _write(root / "DEBIAN" / script, _filled(script, units=units), mode=0o755)


def _system_libraries(root: Path, scratch: Path) -> str:
    """The packages, with their least versions, whose shared libraries the binaries need."""
    binaries = [path for path in _files(root / HOME) if _is_binary(path)]
    private = [f"-l{folder}" for folder in (root / SITE_PACKAGES).glob("*.libs")]
    # dpkg-shlibdeps expects to be run in a source package.
    _write(scratch / "debian/control", "")
    answer = run("dpkg-shlibdeps", "-O", "--ignore-missing-info", *private, *binaries, cwd=scratch)
    return answer.strip().removeprefix("shlibs:Depends=")


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def _digest(path: Path, algorithm: str) -> str:
    return hashlib.new(algorithm, path.read_bytes()).hexdigest()


def _filled(template: str, **values: str) -> str:
    """Fills in each ${name} that is given, and leaves a script's own variables as they are."""
    return Template((TEMPLATES / template).read_text()).safe_substitute(values)


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode())
    path.chmod(mode)


def _link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
