"""`python .ci/check_packages.py DIST` checks that each package has exactly the expected files."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = (".ci/", ".github/", "Makefile")


def check_archive_contents(archive, actual, expected):
    if actual != expected:
        missing, extra = sorted(expected - actual), sorted(actual - expected)
        sys.exit(f"{archive.name} has missing files {missing} and unexpected files {extra}")
    print(f"{archive.name}: {len(actual)} files, {archive.stat().st_size:,} bytes")


def main(dist_directory):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    files = set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    (wheel,), (sdist,) = dist_directory.glob("*.whl"), dist_directory.glob("*.tar.gz")

    with tarfile.open(sdist) as archive:
        actual = {name.partition("/")[2] for name in archive.getnames()}
    check_archive_contents(
        sdist, actual, {name for name in files if not name.startswith(NOT_SHIPPED)} | {"PKG-INFO"}
    )

    python_files = {name.removeprefix("backends/") for name in files if name.endswith(".py")}
    packages = {name.partition("/")[0] for name in python_files if name.startswith("anygrad")}
    dist_info = sdist.name.removesuffix(".tar.gz") + ".dist-info"
    metadata_files = ("METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE")
    expected = {
        *(name for name in python_files if name.partition("/")[0] in packages),
        *(f"{package}/py.typed" for package in packages),
        *(name.removeprefix("backends/") for name in files if name.endswith((".ll", ".cuh"))),
        *(f"{dist_info}/{name}" for name in metadata_files),
    }
    with zipfile.ZipFile(wheel) as archive:
        check_archive_contents(wheel, set(archive.namelist()), expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
