"""How much more of the host's memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: its folder, the files of the limit and the usage, and the prefix of its statistics.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("", "memory.max", "memory.current", "")


def available_memory() -> int:
    """In bytes. A container's or a Slurm job's limit counts, which the machine's own figure ignores."""
    return max(0, min([psutil.virtual_memory().available, *cgroup_headroom(Path("/"))]))


def cgroup_headroom(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's group, and of each group above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = _V1 if controllers else _V2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # a group may be out of sight, or have the limit "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield left + _file_cache(folder, prefix)


def _file_cache(group: Path, prefix: str) -> int:
    """It counts as used, but gives way."""
    file = group / "memory.stat"
    statistics = dict(line.split() for line in file.read_text().splitlines()) if file.exists() else {}
    return sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
