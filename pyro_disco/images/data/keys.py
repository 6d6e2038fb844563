"""Numbers that stand for an image's content or a group's name, the same in every process."""

import hashlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import joblib
import numpy as np
from torch import Tensor

NO_GROUP = -1


def key_of(*parts: str | np.ndarray) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part.data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def key_of_image(image: np.ndarray) -> int:
    """Whatever its type, and however its zeros and holes are written."""
    with np.errstate(over="ignore"):
        values = np.add(image, 0, dtype=np.float32, order="C")
    values[np.isnan(values)] = np.nan
    return key_of(str(image.shape), values)


def key_of_arguments(value: Any) -> str:
    """Of whatever a user passes as images, by content. A file counts by its path."""
    if isinstance(value, list | tuple):
        return joblib.hash([key_of_arguments(part) for part in value])
    return joblib.hash(value.numpy(force=True) if isinstance(value, Tensor) else value)


def read_names(name: str, values: Any, count: int) -> list[Any]:
    """One for each image. Whole floats become integers, as a table may give them either way."""
    if isinstance(values, Mapping | Set):
        raise TypeError(
            f"{name} is a {type(values).__name__}. Pass a name for each image, in order."
        )
    if hasattr(values, "columns"):  # a data frame, of a plate and a well, say
        values = list(values.itertuples(index=False))
    if hasattr(values, "tolist"):
        values = _as_python(values)
    is_one = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    names = [_plain(name, value) for value in ([values] if is_one else values)]
    if len(names) != count:
        raise ValueError(f"{name} has {len(names)} names for {count} images. Pass one for each.")
    return names


def group_keys(groups: Any, count: int) -> list[int]:
    if groups is None:
        return [NO_GROUP] * count
    return [key_of(str(name)) for name in read_names("groups", groups, count)]


def _as_python(values: Any) -> Any:
    """NumPy gives nanoseconds as integers, and days in another form than pandas does."""
    is_dates = isinstance(values, np.ndarray | np.generic) and values.dtype.kind == "M"
    return (values.astype("datetime64[us]") if is_dates else values).tolist()


def _plain(name: str, value: Any) -> Any:
    value = _as_python(value) if hasattr(value, "tolist") else value
    if isinstance(value, tuple | list):
        return tuple(_plain(name, part) for part in value)
    if not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>"):
        raise ValueError(f"{name} holds {value}. Give every image a name.")
    return int(value) if isinstance(value, float) and value.is_integer() else value
