import argparse
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.checkout import CHECKOUT
from packager.deb import build_deb
from packager.programs import BuildError, run
from packager.source import copy_source
from packager.wheel import build_wheel


def main() -> None:
    kind, *words = sys.argv[1:]
    parser = argparse.ArgumentParser(
        f"tools/build-{kind}", description="Build the work tree, and print the file's path."
    )
    parser.add_argument("--output", metavar="DIR", type=Path, default=CHECKOUT / "dist", help="the default is dist/")
    if kind == "deb":
        parser.add_argument("--wheel", metavar="FILE", type=Path, help="pack this wheel of the same source")
    options = parser.parse_args(words, argparse.Namespace(wheel=None))
    if options.wheel and not options.wheel.is_file():
        parser.error(f"there is no file {options.wheel}")
    os.umask(0o022)
    # Only this program needs the PYTHONPATH that it was started with.
    os.environ.pop("PYTHONPATH", None)
    try:
        # With the last commit's time on every file, two builds of the same source are alike.
        os.environ.setdefault("SOURCE_DATE_EPOCH", run("git", "log", "-1", "--format=%ct", cwd=CHECKOUT).strip())
        with TemporaryDirectory(prefix="bbpipe-build-") as scratch:
            source = copy_source(Path(scratch, "source"))
            wheel = options.wheel.absolute() if options.wheel else build_wheel(source, Path(scratch))
            built = build_deb(source, wheel, Path(scratch)) if kind == "deb" else wheel
            options.output.mkdir(parents=True, exist_ok=True)
            print(shutil.copy(built, options.output))
    except BuildError as error:
        sys.exit(f"{parser.prog}: error: {error}")


main()
