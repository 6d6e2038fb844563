"""Remember, in the output folder, which files were written and from what.

So a second run skips what is finished, and replaces only files that a run wrote.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pyro_disco.runtime.files import check_writable, write_atomically

FOLDER = ".pyro-disco"


class Source(NamedTuple):
    """An image file."""

    name: str  # from the folder that the user named, as in "plate1/a.tif"
    folder: str
    digest: str

    @classmethod
    def of(cls, name: str, path: Path) -> "Source":
        return cls(name, str(path.parent.resolve()), digest_of(path))


class Rows(NamedTuple):
    """One image's part of a table."""

    path: str
    digest: str
    cells: list[list[Any]]


class Ledger:
    """:param recipe: all that decides the results beside the image, such as the model's digest."""

    def __init__(self, folder: Path, recipe: str) -> None:
        self._folder = folder
        self._recipe = recipe
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = FileLock(self._folder / FOLDER / "lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(
                f"Another run is writing to {self._folder}. Wait for it, or use another folder."
            ) from None
        with lock:
            yield

    def finished(self, image: Source) -> dict[str, Any] | None:
        """The entry, if this model has labelled the image as it is now, and the files are there."""
        entry = self._read(image.name)
        if entry.get("source") != [self._recipe, image.digest]:
            return None
        are_there = all(self._beside(image, name).exists() for name in entry["files"])
        if are_there and entry["folder"] != image.folder:  # it has moved
            self._write(image.name, entry | {"folder": image.folder})
        return entry if are_there else None

    def write(self, image: Source, files: dict[Path, bytes], **results: Any) -> dict[str, Any]:
        earlier = self._read(image.name)
        has_only_moved = earlier.get("source", [])[1:] == [image.digest]
        if earlier.get("folder", image.folder) != image.folder and not has_only_moved:
            raise ValueError(
                f"{self._folder} has results for another {image.name}, in {earlier['folder']}. "
                "Use another folder."
            )
        known = earlier.get("digests", [])
        for path in files:
            if os.path.lexists(path) and digest_of(path) not in known:
                raise ValueError(
                    f"{path} is not from this command, was edited, or is another image's. Move it, "
                    "or use another folder."
                )
        names = [path.name for path in files]
        digests = [hashlib.sha256(data).hexdigest() for data in files.values()]
        # The claim comes first, so that an interrupt leaves no file that looks like a stranger's.
        old_names = earlier.get("files", [])
        claim = {"folder": image.folder, "files": old_names, "digests": known + digests}
        self._write(image.name, claim)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
        for name in set(old_names) - set(names):
            stale = self._beside(image, name)  # it would pass for this model's
            if stale.exists() and digest_of(stale) in known:
                stale.unlink()
        entry = {
            "source": [self._recipe, image.digest],
            "folder": image.folder,
            "files": names,
            "digests": digests,
        }
        self._write(image.name, entry | results)
        return entry | results

    def rows_to_keep(
        self, table: Path, columns: list[str], images: Collection[Path]
    ) -> dict[str, Rows]:
        """By image, the table's rows for other images than these. Raises if any would be lost."""
        check_writable(table)
        if not table.exists() or not table.stat().st_size:
            return {}
        record = self._read(f"/{digest_of(table)}")  # no image's name starts so
        if not record:
            raise ValueError(
                f"{table} was edited, or is not from this command with -o {self._folder}. Name "
                "another file, or delete it first."
            )
        if record.get("columns") != columns:
            raise ValueError(f"{table} has other columns. Name another file, or delete it first.")
        paths = {str(path.resolve()) for path in images}
        kept = {name: Rows(*rows) for name, rows in record["rows"].items() if rows[0] not in paths}
        gone = [name for name, rows in kept.items() if not os.path.exists(rows.path)]
        digests = set(map(digest_of, filter(Path.exists, images))) if gone else set()
        for name in gone:
            if kept[name].digest in digests:  # it was renamed, and would count twice
                del kept[name]
        if kept and record["recipe"] != self._recipe:
            raise ValueError(
                f"{table} has another model's rows for {len(kept)} other files, such as "
                f"{next(iter(kept))}. Name another file, or delete it first."
            )
        return kept

    def check_totals(self, table: Path, images: Collection[Path]) -> None:
        """Raises if replacing the table would lose anything."""
        check_writable(table)
        if not table.exists() or not table.stat().st_size:
            return
        summed = self._read(f"/totals/{digest_of(table)}").get("images")
        paths = {str(path.resolve()) for path in images}
        if summed is None or any(os.path.exists(path) for path in set(summed) - paths):
            raise ValueError(
                f"{table} was edited, sums other images, or is not from this command with -o "
                f"{self._folder}. Name another file, or delete it first."
            )

    def write_totals(self, table: Path, data: bytes, images: Collection[Path]) -> None:
        self.check_totals(table, images)
        record = {"images": [str(path.resolve()) for path in images]}
        self._write(f"/totals/{hashlib.sha256(data).hexdigest()}", record)
        write_atomically(table, data)

    def write_table(
        self, table: Path, columns: list[str], data: bytes, rows: dict[str, Rows]
    ) -> None:
        digest = hashlib.sha256(data).hexdigest()
        self._write(f"/{digest}", {"recipe": self._recipe, "columns": columns, "rows": rows})
        write_atomically(table, data)

    def _beside(self, image: Source, name: str) -> Path:
        return (self._folder / image.name).with_name(Path(name).name)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _write(self, name: str, entry: dict[str, Any]) -> None:
        write_atomically(self._path(name), json.dumps(entry).encode())

    def _path(self, name: str) -> Path:
        return self._folder / FOLDER / hashlib.sha256(os.fsencode(name)).hexdigest()


def digest_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
