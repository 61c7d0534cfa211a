"""Check that each folder uses only those above it in docs/architecture.md's table, and that no
files use each other in a circle. A source file and the header of the same name count as one.

`check_layers.py BUILD` reads the includes, and also the symbols of BUILD's objects, since a public
header can declare what a later folder defines.
"""

import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
ADAPTER = Path("python/adapter")  # its top-level files belong to no layer
TABLE = (ROOT / "docs/architecture.md").read_text()
LAYERS = re.findall(r"^\| `(include/cairn|src/\w+|python/adapter/\w+)/` \|", TABLE, re.MULTILINE)


def layer_of(path: str) -> int:
    for layer, folder in enumerate(LAYERS):
        if path.startswith(f"{folder}/"):
            return layer
    sys.exit(f"{Path(path).parent}/ is missing from the table in docs/architecture.md")


def includes(*folders: str) -> Iterator[tuple[str, str]]:
    """Each file with each of the project's headers that it includes."""
    for path in (own for folder in folders for own in (ROOT / folder).rglob("*.[ch]*")):
        for name in re.findall(r'^#include (?:"|<(?=cairn/))([^">]+)', path.read_text(), re.M):
            for folder in (path.parent, ROOT / "include", ROOT / "src", ROOT / "python/adapter"):
                if (folder / name).is_file():
                    yield str(path.relative_to(ROOT)), str((folder / name).relative_to(ROOT))
                    break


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


def circles(uses: Iterable[tuple[str, str]]) -> Iterator[list[str]]:
    """Enough circles that breaking them all leaves none."""
    graph = defaultdict(set)
    for pair in uses:
        user, used = (str(Path(path).with_suffix("")) for path in pair)
        if user != used:
            graph[used].add(user)
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1]
        yield circle
        graph[circle[1]].remove(circle[0])


def main(build: Path) -> None:
    uses = sorted({*includes("include", "src", "python/adapter"), *calls(build)})
    layered = [pair for pair in uses if all(Path(path).parent != ADAPTER for path in pair)]
    wrong = {(user, used) for user, used in layered if layer_of(used) > layer_of(user)}
    outside = includes("cli", "examples", "python/adapter")
    wrong |= {(user, used) for user, used in outside if used.startswith("src/")}
    faults = [f"{user} may not use {used}" for user, used in sorted(wrong)]
    faults += [f"a circle: {' uses '.join(circle)}" for circle in circles(uses)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
