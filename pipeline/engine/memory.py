"""Memory for the KV cache, and keeping a step's memory between steps."""

import ctypes
import math
import mmap
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its use, and the field of memory.stat for files that it would give up.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.


def free_bytes(device: str) -> int:
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    free = psutil.virtual_memory().available
    for *names, reclaimable in _CGROUP_FILES:
        try:
            limit, used, stat = ((_CGROUP / name).read_text() for name in names)
            idle = dict(line.split() for line in stat.splitlines()).get(reclaimable, 0)
            free = min(free, max(int(limit) - int(used) + int(idle), 0))
        except (OSError, ValueError):  # The other version of cgroups, or the limit `max`.
            continue
    return int(free)


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor. On Linux it has huge pages, as small ones cost a fault per few tokens."""
    size = math.prod(shape) * dtype.itemsize
    if not (size and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE")):
        return torch.empty(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel has none.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def limit_kernel_caches() -> None:
    """oneDNN keeps a kernel and its workspace for each number of rows: gigabytes, in a server that
    sees them all. It reads these on first use, and a kernel takes a millisecond to make."""
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "48")


def keep_freed_memory() -> None:
    """Have glibc reuse a step's tensors, in the whole process. By default it hands them back to
    the system, and every layer pays for their page faults again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        mallopt(_TRIM_THRESHOLD, 256 << 20)
        mallopt(_TOP_PAD, 64 << 20)  # A thread's heaps have this size, and are then kept.
