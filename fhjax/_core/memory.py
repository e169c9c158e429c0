"""The host memory that this process can still allocate."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller list, for cgroup v2 and v1: the limit file, the usage file, memory.stat's prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_UNLIMITED_BYTES = 2**62  # cgroup v1 reports no limit as about 2**63


def get_available_memory() -> int:
    """The bytes available on the host, within the limits of a container or a Slurm job."""
    return max(min([psutil.virtual_memory().available, *_read_cgroup_available_bytes()]), 0)


def _read_cgroup_available_bytes() -> Iterator[int]:
    """Limit minus usage, for this process's cgroup and each ancestor that has a limit."""
    try:
        memberships = _MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers not in _CGROUP_FILES:
            continue
        limit_name, usage_name, prefix = _CGROUP_FILES[controllers]
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = _CGROUP_ROOT / controllers / ancestor
            # A container mounts only its own subtree, and v2 reports no limit as "max".
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((directory / limit_name).read_text())) < _UNLIMITED_BYTES:
                    usage = int((directory / usage_name).read_text())
                    yield limit - usage + _read_page_cache_bytes(directory, prefix)


def _read_page_cache_bytes(directory: Path, prefix: str) -> int:
    """The page cache counts as usage, but the kernel reclaims it on demand."""
    with contextlib.suppress(OSError):
        counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        return sum(int(counters.get(prefix + n, 0)) for n in ("active_file", "inactive_file"))
    return 0
