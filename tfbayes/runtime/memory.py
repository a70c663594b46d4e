"""Refusing work that cannot fit in memory."""

from pathlib import Path

import psutil

from tfbayes.errors import ModelError

# Control groups of version 2 and of version 1.
_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]
_ALWAYS_FITS = 2**27


def available_bytes() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])


def require_memory(num_bytes: float, what: str, remedy: str) -> None:
    if num_bytes > _ALWAYS_FITS and num_bytes > (free := available_bytes()):
        raise ModelError(
            f"{what} would need {num_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free. {remedy}"
        )
