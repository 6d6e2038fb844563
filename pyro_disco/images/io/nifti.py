"""Read and write NIfTI files, with their axes in nibabel's order."""

import gzip
import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pyro_disco.images.io.image import Header, Layout, Series
from pyro_disco.images.io.spacing import Spacing
from pyro_disco.runtime.memory import check_fits


def axes_in(path: Path) -> int:
    """2 for an image, and 3 for a volume."""
    return 2 if _opened(path).shape[2:3] in ((), (1,)) else 3


def read_nifti(path: Path, layout: Layout) -> Series:
    lazy = _opened(path)
    if axes_in(path) > layout.num_axes:
        raise ValueError("it is a volume, and the model labels images. Pass its slices as arrays.")
    check_fits(12 * math.prod(lazy.shape), "Reading it", "Split it into parts.")
    data, is_zipped = path.read_bytes(), path.suffix.lower() == ".gz"
    # Only a whole read tests the checksum.
    image = lazy.from_bytes(gzip.decompress(data) if is_zipped else data)
    pixels = np.asarray(image.dataobj)
    is_scaled = pixels.dtype.kind == "f" and image.get_data_dtype().kind in "iu"
    if is_scaled and abs(pixels).max() >= 0.5 and abs(pixels - pixels.round()).max() < 1e-3:
        pixels = pixels.round()  # nibabel scales a mask of floats to fill its integers
    frames, channels = (*pixels.shape, 1, 1)[3], math.prod(pixels.shape[4:])
    if pixels.dtype.names:
        pixels = structured_to_unstructured(pixels)
        channels = pixels.shape[-1]
    pixels = pixels.reshape(*(*image.shape, 1)[: layout.num_axes], frames, channels)
    # The standard keeps the fourth axis for time, but scans with several contrasts use it too.
    has_one_mask = layout.label_shape is not None and layout.label_shape[0] == 1
    fourth = "C" if channels == 1 and (has_one_mask or layout.num_channels == frames) else "T"
    axes = "ZYX"[-layout.num_axes :] + fourth + "S"
    return Series(pixels, axes, _header_of(image, layout.num_axes, ".nii" + ".gz" * is_zipped))


def nifti_bytes(values: np.ndarray, source: Header) -> bytes:
    """From (frame, *shape, channel), with the source's geometry."""
    stored = source.nifti.copy()
    frames, *shape, channels = values.shape
    space = stored.get_data_shape()[:3] if frames == channels == 1 else (*shape, 1)[:3]
    rest = [frames] * (frames > 1) + [channels] * (channels > 1)
    data = np.moveaxis(values, 0, -2).reshape(*space, *rest)
    stored.set_data_dtype(data.dtype)
    stored.set_intent("none")
    stored["cal_min"] = stored["cal_max"] = 0
    stored.extensions.clear()
    kind = nibabel.Nifti2Image if isinstance(stored, nibabel.Nifti2Header) else nibabel.Nifti1Image
    plain = kind(data, None, stored).to_bytes()
    return gzip.compress(plain, 1, mtime=0) if source.flavour.endswith(".gz") else plain


def _opened(path: Path) -> Any:
    return nibabel.load(path)


def _header_of(image: Any, num_axes: int, suffix: str) -> Header:
    stored = image.header
    units = [{1: "m", 3: "µm"}.get(int(stored["xyzt_units"]) & 7, "mm")] * num_axes
    columns = image.affine[:3, :num_axes]
    # Slices from a tilted gantry are nearer to each other than their centres are.
    spacing = Spacing.declared(abs(np.linalg.qr(columns)[1].diagonal()).tolist(), units)
    zooms = stored.get_zooms()[:num_axes]
    is_clear = spacing is None or any(
        np.allclose(steps[: len(zooms)], zooms, rtol=0.02)
        for steps in (spacing.steps, np.linalg.norm(columns, axis=0))
    )
    directions = ""
    if spacing and (stored["sform_code"] or stored["qform_code"]):
        directions = "".join(filter(None, nibabel.aff2axcodes(image.affine)[:num_axes]))
    return Header(
        flavour=suffix,
        spacing=spacing if is_clear else None,
        has_two_spacings=not is_clear,
        directions=directions,
        nifti=stored,
    )
