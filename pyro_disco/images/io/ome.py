"""Which planes of an OME-TIFF set lie in one file. tifffile would read the whole set."""

import math
from itertools import product
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from pyro_disco.images.io.spacing import Spacing


class Planes(NamedTuple):
    """One image of the set, as far as the file holds it."""

    pages: np.ndarray  # their numbers in the file
    axes: str  # of ``pages``: Z, C and T, in the order of storage
    channels: tuple[str, ...]
    spacing: Spacing | None
    is_whole_in_depth: bool


def planes_in(path: Path, description: str, num_pages: int) -> list[Planes]:
    """Empty for a lone page whose description lies in a file that is missing."""
    root = ElementTree.fromstring(description)
    file_id = root.get("UUID")
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        companion = path.with_name(Path(pointer.attrib["MetadataFile"]).name)
        if companion.exists():
            is_xml = companion.suffix.lower() in (".ome", ".xml")
            text = companion.read_bytes() if is_xml else tifffile.tiffcomment(companion)
            root = ElementTree.fromstring(text or "")
        elif num_pages == 1:
            return []
        else:
            raise ValueError(f"{companion.name} describes its pages. Put that file beside it.")

    def is_here(entry: Element) -> bool:
        if (link := entry.find("{*}UUID")) is None:
            return pointer is None
        if file_id and link.text:
            return link.text.strip() == file_id
        return link.get("FileName") == path.name

    images = []
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        entries = list(filter(is_here, pixels.iterfind("{*}TiffData")))
        if planes := _planes_of(pixels, entries, num_pages):
            images.append(planes)
    if not images and num_pages > 1:
        raise ValueError("its OME description names none of its pages. Save it again.")
    return images


def _planes_of(pixels: Element, entries: list[Element], num_pages: int) -> Planes | None:
    axes = pixels.attrib["DimensionOrder"][:1:-1]
    channels = pixels.findall("{*}Channel")
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in axes}
    sizes["C"] //= int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
    shape = tuple(sizes.values())

    page_at = {}
    for entry in entries:
        first_page = int(entry.get("IFD", 0))
        start = int(np.ravel_multi_index([int(entry.get(f"First{a}", 0)) for a in axes], shape))
        usual_count = 1 if "IFD" in entry.attrib else num_pages
        count = int(entry.get("PlaneCount", entry.get("NumPlanes", usual_count)))
        # A run that was stopped describes planes that it never wrote.
        for step in range(min(count, num_pages - first_page, math.prod(shape) - start)):
            page_at[np.unravel_index(start + step, shape)] = first_page + step
    if not page_at:
        return None

    held = [sorted(set(places)) for places in zip(*page_at, strict=True)]
    if len(page_at) < math.prod(map(len, held)):
        raise ValueError(
            "some of its frames lack channels or slices, as when a run is stopped. Save the whole "
            "frames as a file of their own."
        )
    pages = np.reshape([page_at[place] for place in product(*held)], list(map(len, held)))
    names = [channel.get("Name", "") for channel in channels]
    return Planes(
        pages,
        axes,
        tuple(names[place] for place in held[axes.index("C")]) if len(names) == sizes["C"] else (),
        _spacing_of(pixels),
        len(held[axes.index("Z")]) == sizes["Z"],
    )


def _spacing_of(pixels: Element) -> Spacing | None:
    names = [f"PhysicalSize{axis}" for axis in ("ZYX" if pixels.get("PhysicalSizeZ") else "YX")]
    steps = [float(pixels.get(name) or 0) for name in names]
    units = [pixels.get(f"{name}Unit", "µm") for name in names]
    return Spacing.declared(steps, units) or Spacing.declared(steps[-2:], units[-2:])
