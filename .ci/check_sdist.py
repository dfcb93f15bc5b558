"""`check_sdist.py SDIST CHECKOUT` fails unless the sdist holds just the files that git tracks."""

import subprocess
import sys
import tarfile

# These mean nothing outside a clone.
LEFT_OUT = (".ci/", ".gitignore")


def git_files(checkout: str, *options: str) -> set[str]:
    listing = subprocess.check_output(
        ["git", "-C", checkout, "ls-files", "-z", *options], text=True
    )
    return {name for name in listing.split("\0") if name and not name.startswith(LEFT_OUT)}


def main(sdist: str, checkout: str) -> None:
    with tarfile.open(sdist) as archive:
        held = {member.name.split("/", 1)[1] for member in archive if not member.isdir()}
    wanted = git_files(checkout) - git_files(checkout, "--deleted") | {"PKG-INFO"}
    if missing := sorted(wanted - held):
        sys.exit(f"The sdist lacks {missing}. Add them to sdist.include in pyproject.toml.")
    if extra := sorted(held - wanted):
        sys.exit(f"The sdist holds {extra}, which git does not track. Add or remove them.")
    print(f"sdist:          {len(held)} files, as in git")


if __name__ == "__main__":
    main(*sys.argv[1:])
