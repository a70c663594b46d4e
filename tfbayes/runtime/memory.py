"""Checks that work fits in memory, and the message for when it has run out."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil
import tensorflow as tf

from tfbayes.errors import ModelError, caused_by, private_member

_OWN_GROUPS, _GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: the files that hold the limit and the usage, and the statistic for
# the part of that usage which is reclaimable file cache.
_VERSION_2 = ("memory.max", "memory.current", "inactive_file")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_ALWAYS_FITS = 2**27


def available_bytes() -> float:
    """The free memory of the host, within the limits of this process's cgroup and its parents."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, cache = _VERSION_1 if controllers else _VERSION_2
        root = _GROUP_ROOT / ("memory" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            if (folder / limit_file).exists() and (limit := _read(folder / limit_file)).isdigit():
                words = _read(folder / "memory.stat").split()
                cached = int(dict(zip(words[::2], words[1::2], strict=True)).get(cache, 0))
                yield int(limit) - int(_read(folder / use_file) or 0) + cached


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def device_bytes() -> float:
    """The free memory of the GPU that ops are placed on. Infinite if they run on the CPU."""
    device = tf.DeviceSpec.from_string(tf.identity(tf.constant(0.0)).device)
    if device.device_type != "GPU":
        return math.inf
    name = f"GPU:{device.device_index}"
    devices = private_member("tensorflow.python.client.device_lib", "list_local_devices")()
    limit = next(each.memory_limit for each in devices if each.name.endswith(name))
    return limit - tf.config.experimental.get_memory_info(name)["current"]


def fits_in_memory(num_bytes: float) -> bool:
    return num_bytes <= _ALWAYS_FITS or num_bytes <= available_bytes()


def require_memory(num_bytes: float, what: str, remedy: str, on_device: bool = False) -> None:
    """Raise unless `num_bytes` are free on the host and, with `on_device`, on the GPU too."""
    if num_bytes <= _ALWAYS_FITS:
        return
    places = {"": available_bytes(), " on the GPU": device_bytes() if on_device else math.inf}
    for place, free in places.items():
        if num_bytes > free:
            raise ModelError(
                f"{what} would need {num_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
                f"is free{place}. {remedy}"
            )


def is_out_of_memory(error: BaseException) -> bool:
    return caused_by(error, MemoryError, tf.errors.ResourceExhaustedError)


def out_of_memory(name: str, error: BaseException) -> str:
    detail = str(getattr(error, "message", error)).strip().splitlines()
    said = next((line.strip() for line in detail if "memory" in line.lower() or "OOM" in line), "")
    return (
        f"{name} ran out of memory{f' ({said[-200:]})' if said else ''}. Look for an array with an "
        "entry for every pair of rows, as when shapes (n, 1) and (n,) meet. Otherwise use fewer "
        "rows, chains or draws at once."
    )
