"""Remember, in the output folder, which files were written for an image and from what.

So a second run skips what is finished, and replaces only files that a run wrote.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pyro_disco.runtime.files import write_atomically

_FOLDER = ".pyro-disco"


class Ledger:
    def __init__(self, folder: Path, model: Path) -> None:
        self._folder = folder
        self._model = _digest(model)
        (folder / _FOLDER).mkdir(parents=True, exist_ok=True)

    def finished(self, image: Path) -> dict[str, Any] | None:
        """The entry, if this model has labelled the image as it is now, and the files are there."""
        entry = self._read(image)
        if entry.get("source") != self._source(image):
            return None
        are_there = all((self._folder / name).exists() for name in entry["files"])
        return entry if are_there else None

    def write(self, image: Path, files: dict[Path, bytes], **results: Any) -> dict[str, Any]:
        earlier = self._read(image)
        folder = str(image.parent.resolve())
        has_only_moved = earlier.get("source", [])[1:] == self._source(image)[1:]
        if earlier.get("folder", folder) != folder and not has_only_moved:
            raise ValueError(
                f"{self._folder} has results for another {image.name}, in {earlier['folder']}. "
                "Use another folder."
            )
        known = earlier.get("digests", [])
        for path in files:
            if os.path.lexists(path) and _digest(path) not in known:
                raise ValueError(
                    f"{path} is not from this command, or was edited. Use another folder."
                )
        names = [path.name for path in files]
        digests = [hashlib.sha256(data).hexdigest() for data in files.values()]
        # The claim comes first, so that an interrupt leaves no file that looks like a stranger's.
        old_names = earlier.get("files", [])
        self._write(image, {"folder": folder, "files": old_names, "digests": known + digests})
        for path, data in files.items():
            write_atomically(path, data)
        for name in set(old_names) - set(names):
            stale = self._folder / Path(name).name  # it would pass for this model's
            if stale.exists() and _digest(stale) in known:
                stale.unlink()
        entry = {
            "source": self._source(image),
            "folder": folder,
            "files": names,
            "digests": digests,
        }
        self._write(image, entry | results)
        return entry | results

    def _source(self, image: Path) -> list[Any]:
        status = image.stat()
        return [self._model, status.st_size, status.st_mtime_ns]

    def _read(self, image: Path) -> dict[str, Any]:
        path = self._path(image)
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _write(self, image: Path, entry: dict[str, Any]) -> None:
        write_atomically(self._path(image), json.dumps(entry).encode())

    def _path(self, image: Path) -> Path:
        return self._folder / _FOLDER / hashlib.sha256(os.fsencode(image.name)).hexdigest()


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
