"""Look over all the training masks, to find their classes and what went wrong in saving them."""

from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import find_objects, label, maximum_filter

from pyro_disco.images.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.masks import Mask, unpack_colours
from pyro_disco.images.smudges import Histogram, looks_smudged, true_values
from pyro_disco.runtime.checks import warn

_WHITES = (255, 65535)
_SURELY_SMUDGED = 5  # stray values; fewer may be thin classes
_FEWEST_OBJECTS = 4  # in a mask
_SURELY_OBJECTS = 40  # even if they touch
_MASKS_FOR_OBJECTS = 8
_HISTOGRAMS_AT_ONCE = 64
_SAVING_REMEDY = "Save masks as PNG or TIFF, without smoothing, and resize by nearest neighbour."
_OBJECTS_REMEDY = "Pass labels > 0, or --objects on the command line, and count the objects later."


@dataclass
class Survey:
    """What the masks so far have shown."""

    in_colour: list[Histogram] = field(default_factory=list)
    in_0_and_1: list[Histogram] = field(default_factory=list)
    in_numbers: list[Histogram] = field(default_factory=list)  # the rest
    palettes: list[dict[int, int]] = field(default_factory=list)  # of each mask
    number_objects: list[bool] = field(default_factory=list)  # some masks that have many values
    are_jpegs: list[bool] = field(default_factory=list)  # of each mask

    def add(self, mask: Mask) -> None:
        histogram = Histogram.of(mask.values)
        is_binary = np.isin(histogram.values, (0, 1)).all() and histogram.values.any()
        in_numbers = self.in_0_and_1 if is_binary else self.in_numbers
        histograms = self.in_colour if mask.is_colour else in_numbers
        histograms.append(histogram)
        if len(histograms) > _HISTOGRAMS_AT_ONCE:
            histograms[:] = [Histogram.joined(histograms)]
        self.palettes.append(mask.palette)
        self.are_jpegs.append(mask.is_jpeg)
        has_many = (histogram.values > 0).sum() >= _FEWEST_OBJECTS and 0 in histogram.values
        if has_many and len(self.number_objects) < _MASKS_FOR_OBJECTS:
            self.number_objects.append(_numbers_objects(mask.values, histogram.values))


def choose_code(surveys: list[Survey], ignore_label: int) -> LabelCode:
    """From each rank's survey."""
    survey = Survey()
    for own in surveys:
        for name, findings in vars(own).items():
            getattr(survey, name).extend(findings)
    if ignore_label == 0:  # then they are strokes, of which each class may have just one
        survey.number_objects.clear()
    code = _by_palette(survey, ignore_label) or _by_value(survey, ignore_label)
    if any(survey.are_jpegs) and not code.smudged_from:
        warn(f"labels holds JPEG files, whose compression changes the classes. {_SAVING_REMEDY}")
    if _are_objects(survey) and not code.smudged_from:
        warn(
            "labels seems to give each object its own number, so the field would learn to tell "
            f"object 1 from object 2. {_OBJECTS_REMEDY}"
        )
    return code


def _by_value(survey: Survey, ignore_label: int) -> LabelCode:
    is_colour = bool(survey.in_colour)
    greys = survey.in_0_and_1 + survey.in_numbers
    if is_colour:
        greys = [own._replace(values=Mask(own.values, False, {}).colours) for own in greys]
    everything = Histogram.joined(survey.in_colour + greys)
    may_be_mixed = not is_colour and survey.in_0_and_1 and survey.in_numbers and ignore_label != 1
    if may_be_mixed and (code := _of_mixed_whites(survey, ignore_label)):
        return code
    return _without_smudges(everything, is_colour, _are_objects(survey), ignore_label)


def _of_mixed_whites(survey: Survey, ignore_label: int) -> LabelCode | None:
    others = Histogram.joined(survey.in_numbers)
    values = true_values(others, is_colour=False)
    if (
        values[-1] not in _WHITES
        or values[-1] == ignore_label
        or np.isin(values[:-1], (0, ignore_label), invert=True).any()
    ):
        return None
    white = values[-1]
    warn(
        f"Some of labels hold 0 and 1, and others 0 and {white}, so 1 is read as {white}. If they "
        f"are different classes, number them 1 and 2; if {white} means unknown, pass "
        f"ignore_label={white}."
    )
    classes = np.array([0, white], values.dtype)
    smudged_from = (0, int(white)) if len(values) < len(others.values) else ()
    return LabelCode.of(classes, ignore_label, smudged_from=smudged_from, reads_1_as_white=True)


def _without_smudges(
    histogram: Histogram, is_colour: bool, are_objects: bool, ignore_label: int
) -> LabelCode:
    values = histogram.values
    if are_objects and len(values) > MAX_CLASSES:
        raise ValueError(
            f"labels has {len(values):,} values, and seems to give each object its own number. "
            f"{_OBJECTS_REMEDY}"
        )
    clean = values if are_objects else true_values(histogram, is_colour)
    num_strays = len(values) - len(clean)
    if not num_strays:
        if not are_objects and len(values) <= MAX_CLASSES and looks_smudged(histogram, is_colour):
            warn(
                f"labels holds {len(values)} values, many in a jumble such as JPEG or "
                f"anti-aliasing leaves, and all count as classes. {_SAVING_REMEDY}"
            )
        return LabelCode.of(values, ignore_label, is_colour=is_colour)
    shown = (unpack_colours(clean) if is_colour else clean).tolist()
    finding = (
        f"labels holds {num_strays:,} stray values along the boundaries of {shown}, as JPEG or "
        "anti-aliasing leaves them."
    )
    if num_strays < _SURELY_SMUDGED:
        warn(f"{finding} They count as classes. If they are none, round them to the nearest class.")
        return LabelCode.of(values, ignore_label, is_colour=is_colour)
    warn(
        f"{finding} Each is read as the nearest class. {_SAVING_REMEDY} "
        "If the strays are classes, number all classes 0, 1, 2, …"
    )
    smudged_from = tuple(int(value) for value in clean if value >= 0)
    return LabelCode.of(clean, ignore_label, is_colour=is_colour, smudged_from=smudged_from)


def _by_palette(survey: Survey, ignore_label: int) -> LabelCode | None:
    """A colour keeps the number that it has in the first mask that shows it."""
    pairs = dict.fromkeys(pair for palette in survey.palettes for pair in palette.items())
    numbers = {number for number, _ in pairs}
    colours = {colour for _, colour in pairs}
    if not all(survey.palettes) or len(colours) > len(numbers):
        if len(pairs) > len(numbers):
            warn(
                "The palettes of labels give one number several colours, and the masks are read "
                "by number. If the colours are what counts, save all the masks as RGB."
            )
        return None
    palette: dict[int, int] = {}
    for number, colour in pairs:
        if colour not in palette.values():
            unused = set(range(len(pairs) + 1)) - {*palette, ignore_label}
            palette[min(unused) if number in palette else number] = colour
    if len(palette) < len(pairs):
        warn(
            "The palettes of labels differ in their order, so the masks are read by colour, with "
            "the numbers of the first. If the numbers are what counts, save them as grey."
        )
    values = np.array(sorted(palette), np.min_scalar_type(max(palette)))
    return LabelCode.of(values, ignore_label, palette=tuple(sorted(palette.items())))


def _are_objects(survey: Survey) -> bool:
    return sum(survey.number_objects) > 0.7 * len(survey.number_objects)


def _numbers_objects(mask: np.ndarray, values: np.ndarray) -> bool:
    """Each value is one piece. The parts of a body are too, but they touch, and are few."""
    objects = values[values > 0]
    numbered = np.where(mask > 0, np.searchsorted(objects, mask) + 1, 0)
    neighbours = np.ones((3,) * mask.ndim)
    pieces = [numbered[box] == number for number, box in enumerate(find_objects(numbered), 1)]
    are_whole = [own.sum() > 1 and label(own, neighbours)[1] == 1 for own in pieces]
    touching = np.unique(numbered[(numbered > 0) & (maximum_filter(numbered, 3) > numbered)])
    stand_apart = len(touching) < len(objects) / 2
    return bool(np.mean(are_whole) > 0.9 and (stand_apart or len(objects) >= _SURELY_OBJECTS))
