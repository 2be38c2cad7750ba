"""Names the packages and builds the C code; everything else is declared in pyproject.toml."""

# setuptools provides distutils, so it must be imported first.
from setuptools import Extension, find_packages, setup

# isort: split
from distutils.ccompiler import new_compiler
from distutils.command.build_scripts import build_scripts
from distutils.sysconfig import customize_compiler
from glob import glob
from tempfile import TemporaryDirectory

# These folders lie at the top of the repository, but are installed inside bbpipe, so that the wheel takes only that
# one name. The links to them in bbpipe/ give mypy, the import check and editors the same view.
FOLDERS = ("stages", "repository", "pgformats", "pipeline")
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter"]


class BuildScripts(build_scripts):
    """Adds bbpipe-wal, which is a C program, to the commands."""

    def run(self) -> None:
        super().run()
        compiler = new_compiler()
        customize_compiler(compiler)
        with TemporaryDirectory() as objects:
            compiled = compiler.compile(["bbpipe/archiving/hook/front.c"], objects, extra_postargs=WARNINGS)
            compiler.link_executable(compiled, "bbpipe-wal", self.build_dir)


def packages() -> list[str]:
    linked = [pattern for folder in FOLDERS for pattern in (f"bbpipe.{folder}", f"bbpipe.{folder}.*")]
    inner = find_packages(include=[pattern.removeprefix("bbpipe.") for pattern in linked])
    return find_packages(include=["bbpipe", "bbpipe.*"], exclude=linked) + [f"bbpipe.{name}" for name in inner]


def extension(folder: str) -> Extension:
    return Extension(
        f"bbpipe.{folder}._native",
        sources=sorted(glob(f"{folder}/native/*.c")),
        depends=sorted(glob(f"{folder}/native/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-O3", *WARNINGS],
        py_limited_api=True,
    )


setup(
    packages=packages(),
    data_files=[("share/doc/bbpipe", ["CHANGELOG.md"])],
    package_dir={"bbpipe": "bbpipe", **{f"bbpipe.{folder}": folder for folder in FOLDERS}},
    ext_modules=[extension("pgformats"), extension("pipeline")],
    scripts=["bbpipe/archiving/hook/bbpipe-wal-worker"],
    cmdclass={"build_scripts": BuildScripts},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
