"""`fetch_headers.py FOLDER` unpacks the header wheels that pyproject.toml pins.

It takes those for Python 3.12 whatever runs it: the headers are the same, and the newest Python
has no such wheels. Their dependencies, which would add over a gigabyte, are left out.
"""

import subprocess
import sys
import tomllib
from pathlib import Path


def main(folder: str) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    pins = [x.partition(";")[0] for x in project["build-system"]["requires"] if "sys_platform" in x]
    options = "--quiet --upgrade --no-deps --no-compile --only-binary=:all: --python-version=3.12"
    command = [sys.executable, "-m", "pip", "install", *options.split(), "--target", folder]
    subprocess.run([*command, *pins], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
