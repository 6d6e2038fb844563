"""Each file's group or well, from its folders or from a table."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from pyro_disco.cli.folders import comparable, is_image

FOLDERS = "folders"


def names_of(kind: str, source: str | None, files: Collection[str]) -> dict[str, str]:
    """By file, as in "plate1/A1/a.tif". A group is the first folder, and a well the last.

    :param kind: "group" or "well".
    """
    if source is None:
        return {}
    names = _from_folders(kind, files) if source == FOLDERS else _from_table(kind, source, files)
    if missing := [file for file in files if not names.get(file)]:
        fix = (
            "Put each into a sub-folder." if source == FOLDERS else f"Give each a row in {source}."
        )
        raise ValueError(f"{len(missing)} files, such as {missing[0]}, have no {kind}. {fix}")
    return names


def _from_folders(kind: str, files: Collection[str]) -> dict[str, str]:
    folders = {file: PurePosixPath(file).parent.parts for file in files}
    return {
        file: "/".join(parts[: 1 if kind == "group" else None]) for file, parts in folders.items()
    }


def _from_table(kind: str, source: str, files: Collection[str]) -> dict[str, str]:
    import pandas as pd

    if not Path(source).is_file():
        raise ValueError(
            f"--{kind}s takes the word {FOLDERS} or a CSV file, and {source} is neither."
        )
    try:
        table = pd.read_csv(source, dtype=str, keep_default_na=False, index_col=False)
    except ValueError as error:
        raise ValueError(f"{source} cannot be read: {error}. Save it as CSV in UTF-8.") from error
    table.columns = table.columns.str.strip().str.lower()
    if not {"file", kind} <= set(table.columns):
        raise ValueError(
            f"{source} has the columns {list(table.columns)}. It needs file and {kind}, with "
            "commas between them."
        )
    rows: dict[str, list[tuple[tuple[str, ...], str]]] = {}
    for cell, name in zip(table["file"], table[kind], strict=True):
        path = PurePosixPath(cell.strip().replace("\\", "/"))
        stem = comparable(Path(path.name if is_image(path) else f"{path.name}.tif"))
        rows.setdefault(stem, []).append((path.parent.parts, name.strip()))
    times_used = Counter(comparable(Path(file)) for file in files)
    names = {}
    for file in files:
        folders, stem = PurePosixPath(file).parent.parts, comparable(Path(file))
        of_stem = rows.get(stem, [])
        # Its own path; a longer one that ends in it; or its name alone, if no other file has that.
        found = (
            {name for parts, name in of_stem if parts == folders}
            or {name for parts, name in of_stem if folders and parts[-len(folders) :] == folders}
            or {
                name for parts, name in of_stem if times_used[stem] == 1 and not (parts and folders)
            }
            or {""}
        )
        if len(found) > 1:
            raise ValueError(f"{source} gives {file} the {kind}s {sorted(found)}. Keep one.")
        (names[file],) = found
    return names
