"""Refuse what cannot fit in memory, before the work starts."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}  # by file system
# In the words of torch on Linux, on Windows and on a GPU, of C++, of the system, and of Rust.
_SHORTAGE = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc|cannot allocate memory"
    "|PyObject pointer is null",
    re.IGNORECASE,
)
_SURELY_FITS = 2**26


def check_fits(num_bytes: int, what: str, remedy: str) -> None:
    if num_bytes > _SURELY_FITS and num_bytes > (left := memory_left()):
        raise MemoryError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, and this machine has "
            f"{left / 1e9:.1f} left for this process. {remedy}"
        )


def memory_left() -> float:
    """The bytes that this process may still take, by the machine, its cgroups and its limits."""
    process = psutil.Process()
    used = process.memory_info()
    left = [min(psutil.virtual_memory().total, _container_limit()) - used.rss]
    if hasattr(process, "rlimit"):  # macOS and Windows enforce no such limits
        for kind, counted in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                left.append(limit - counted)
    return max(min(left), 0)


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Of this error or one that led to it. Only Python and NumPy raise ``MemoryError``."""
    if error is None:
        return False
    is_told = not isinstance(error, ValueError) and bool(_SHORTAGE.search(str(error)))
    return isinstance(error, MemoryError) or is_told or is_lack_of_memory(error.__context__)


def _container_limit() -> float:
    """Docker limits the process's own cgroup. Slurm and systemd often limit one above it."""
    texts = [_read(path).strip() for path in _limit_files()]
    return min((int(text) for text in texts if text.isdigit()), default=math.inf)


def _limit_files() -> Iterator[Path]:
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        if kind not in groups:
            continue
        root, folder = map(_unescaped, mount.split()[3:5])
        # A container's mount shows only its own part of the tree.
        steps = groups[kind].relative_to(root).parts if groups[kind].is_relative_to(root) else ()
        for depth in range(len(steps) + 1):
            yield Path(folder, *steps[:depth], _LIMIT_FILES[kind])


def _unescaped(path: str) -> str:
    """The table of mounts writes a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # another system, or a cgroup without the memory controller
        return ""
