"""Names the packages and builds the C extensions; everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, find_packages, setup

# These folders lie at the top of the repository, but are installed inside bbpipe, so that the wheel takes only that
# one name. The links to them in bbpipe/ give mypy, the import check and editors the same view.
FOLDERS = ("stages", "repository", "pgformats", "pipeline")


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
        extra_compile_args=["-O3", "-Wall", "-Wextra", "-Wno-unused-parameter"],
        py_limited_api=True,
    )


setup(
    packages=packages(),
    package_dir={"bbpipe": "bbpipe", **{f"bbpipe.{folder}": folder for folder in FOLDERS}},
    ext_modules=[extension("pgformats"), extension("pipeline")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
