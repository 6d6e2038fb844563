"""Write a file whole, or not at all."""

import errno
import os
import shutil
import stat
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

FilePath = str | os.PathLike[str]

_ANY_WRITE_BIT = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_atomically(path: FilePath, data: bytes) -> None:
    """A file that is replaced keeps its permissions, and a symbolic link stays a link."""
    check_writable(path)
    try:
        _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        if error.errno is None:
            raise
        cause = error.strerror
        if error.errno == errno.EACCES:
            cause = f"{cause} (the folder must be writable too)"
        # The error names the draft, which the user has never heard of.
        raise OSError(error.errno, cause, os.fspath(path)) from None


def check_writable(path: FilePath) -> None:
    """Renaming a draft would replace anything, so refuse what should not be replaced."""
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        folder = Path(os.path.realpath(path)).parent
        if folder.is_dir():
            return
        problem = f"Cannot write {path}: the folder {folder} does not exist."
        raise FileNotFoundError(f"{problem} Create it first.") from None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file in it.")
    if not stat.S_ISREG(mode):
        raise OSError(f"Cannot write {path}: it is a pipe, device or socket. Name a regular file.")
    # Root has access to everything, so the bits count too.
    if not (mode & _ANY_WRITE_BIT and os.access(path, os.W_OK)):
        fix = "Make it writable, or use another name."
        raise PermissionError(f"Cannot write {path}: it is read-only. {fix}")


def is_same_file(first: FilePath, second: FilePath) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return Path(os.path.realpath(first)) == Path(os.path.realpath(second))


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    overwrites = target.exists()
    # Nobody else may open the draft of a private file, even for a moment.
    opener = partial(os.open, mode=0o600 if overwrites else 0o666)
    try:
        with open(draft, "xb", opener=opener) as file:
            if overwrites:
                _copy_permissions(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(target: Path, draft: Path) -> None:
    """As far as this user and this file system allow. Only root may give a file away."""
    old = target.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(target, draft)
