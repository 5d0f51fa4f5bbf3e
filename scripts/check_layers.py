#!/usr/bin/env python3
"""Fails if a file of src/ includes from a layer that is not below its own.

The layers are the rows of the table in docs/design.md, lowest first.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Headers of other projects, and the only folders that may include them.
CONFINED = {
    "cuda": ("device/", "tools/bench/"),
    "nvtx3/": ("device/",),
    "ucp/": ("transport/ucx/",),
    "infiniband/": ("transport/verbs/",),
}


def levels(root: Path) -> dict[str, int]:
    table = (root / "docs/design.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    return {name: level for level, row in enumerate(rows) for name in re.findall(r"\w+", row)}


def faults(root: Path) -> Iterator[str]:
    level = levels(root)
    for path in sorted((root / "src").glob("*/**/*.[ch]*")):
        if "__pycache__" in path.parts:
            continue
        name = str(path.relative_to(root / "src"))
        own = name.split("/")[0]
        if own not in level:
            yield f"src/{name}: docs/design.md has no layer '{own}'"
            continue
        for mark, header in re.findall(r'^#\s*include\s*(["<])(.*?)[">]', path.read_text(), re.M):
            other = header.split("/")[0]
            if mark == '"' and other != own and level.get(other, len(level)) >= level[own]:
                yield f"src/{name}: {header} is not in a layer below '{own}'"
            for prefix, folders in CONFINED.items():
                if mark == "<" and header.startswith(prefix) and not name.startswith(folders):
                    yield f"src/{name}: only {' and '.join(folders)} may include {header}"


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
    sys.exit("\n".join(found) or None)
