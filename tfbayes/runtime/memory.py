"""Refusing work that cannot fit in memory."""

from pathlib import Path

import psutil

from tfbayes.errors import ModelError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ALWAYS_FITS = 2**27


def available_bytes() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    free = psutil.virtual_memory().available
    return min(free, int(limit)) if limit.isdigit() else free


def require_memory(num_bytes: float, what: str, remedy: str) -> None:
    if num_bytes > _ALWAYS_FITS and num_bytes > (free := available_bytes()):
        raise ModelError(
            f"{what} would need {num_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free. {remedy}"
        )
