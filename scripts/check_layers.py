"""Check that each folder uses only those above it in docs/architecture.md's table.

`check_layers.py BUILD` reads the includes, and also the symbols of BUILD's objects, since a public
header can declare what a later folder defines.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/architecture.md").read_text()
LAYERS = re.findall(r"^\| `(include/cairn|src/\w+)/` \|", TABLE, re.MULTILINE)


def layer_of(path: str) -> int:
    folder = "/".join(path.split("/")[:2])
    if folder not in LAYERS:
        sys.exit(f"{folder}/ is missing from the table in docs/architecture.md")
    return LAYERS.index(folder)


def includes(*folders: str) -> Iterator[tuple[str, str]]:
    """Each file with each of the library's headers that it includes."""
    for path in (own for folder in folders for own in (ROOT / folder).rglob("*.[ch]*")):
        for name in re.findall(r'^#include ["<](\w+/[^">]+)', path.read_text(), re.MULTILINE):
            for header in (f"include/{name}", f"src/{name}"):
                if (ROOT / header).exists():
                    yield str(path.relative_to(ROOT)), header


def calls(build: Path) -> Iterator[tuple[str, str]]:
    """Each source file with each one whose symbols it uses."""
    objects = [str(path) for path in build.glob("src/CMakeFiles/*.dir/*/**/*.o")]
    if not objects:
        sys.exit(f"{build} has no objects; run make test-c")
    listing = subprocess.check_output(["nm", "--extern-only", "-A", "-P", *objects], text=True)
    symbols = re.findall(r"\.dir/(\S+)\.o: (\S+) (\w)", listing)
    homes = {name: source for source, name, kind in symbols if kind != "U"}
    for source, name, kind in symbols:
        if kind == "U" and name in homes:
            yield f"src/{source}", f"src/{homes[name]}"


def main(build: Path) -> None:
    uses = {*includes("include", "src"), *calls(build)}
    wrong = {(user, used) for user, used in uses if layer_of(used) > layer_of(user)}
    outside = includes("cli", "examples", "python/adapter")
    wrong |= {(user, used) for user, used in outside if used.startswith("src/")}
    if wrong:
        sys.exit("\n".join(f"{user} may not use {used}" for user, used in sorted(wrong)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
