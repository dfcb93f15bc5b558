"""Prints, as JSON, where this Python has what the extension is built from.

Arguments name folders of unpacked header wheels, which are searched before Python's path.
"""

import json
import os
import sys
import sysconfig
from pathlib import Path

# Each folder's name in the repository, its place in a wheel, and a file that it must hold.
# The frontend reaches its own headers through "../include", so that name has to stay.
WHEEL_FOLDERS = [
    ("cudnn_frontend/include", "include", "cudnn_frontend.h"),
    ("cudnn/include", "nvidia/cudnn_jit/include", "cudnn.h"),
    ("cuda/include", "nvidia/cu13/include", "cuda.h"),
    ("jaxlib/include", "jaxlib/include", "xla/ffi/api/ffi.h"),
    ("nanobind", "nanobind", "src/nb_combined.cpp"),
]


def find(roots: list[str], folder: str, file: str) -> str:
    for root in roots:
        if Path(root, folder, file).is_file():
            return str(Path(root, folder).resolve())
    sys.exit(f"{Path(folder, file)} is in none of {', '.join(roots)}")


def main() -> None:
    path = sys.path[1:]  # The first entry is this script's folder.
    folders = {name: find(sys.argv[1:] + path, *place) for name, *place in WHEEL_FOLDERS}
    folders["python"] = find([sysconfig.get_path("include")], "", "Python.h")
    print(json.dumps({"python": sys.executable, "path": os.pathsep.join(path), "folders": folders}))


if __name__ == "__main__":
    main()
