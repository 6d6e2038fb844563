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
        with open(model, "rb") as file:
            self._model = hashlib.file_digest(file, "sha256").hexdigest()
        (folder / _FOLDER).mkdir(parents=True, exist_ok=True)

    def finished(self, image: Path) -> dict[str, Any] | None:
        """The entry, if this model has labelled the image as it is now, and the files are there."""
        entry = self._read(image)
        if entry.get("source") != self._source(image):
            return None
        are_there = all((self._folder / name).exists() for name in entry["files"])
        return entry if are_there else None

    def write(self, image: Path, files: dict[Path, bytes], **results: Any) -> dict[str, Any]:
        earlier = self._read(image).get("files", [])
        for path in files:
            if os.path.lexists(path) and path.name not in earlier:
                raise ValueError(
                    f"{path} exists, and is not from this command. Use another folder."
                )
        names = [path.name for path in files]
        # The claim comes first, so that an interrupt leaves no file that looks like a stranger's.
        self._write(image, {"files": sorted({*earlier, *names})})
        for path, data in files.items():
            write_atomically(path, data)
        for name in set(earlier) - set(names):  # they would pass for this model's
            (self._folder / Path(name).name).unlink(missing_ok=True)
        entry = {"source": self._source(image), "files": names, **results}
        self._write(image, entry)
        return entry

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
