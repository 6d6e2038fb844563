"""Look over all the training masks to find their classes, or refuse them if those are unclear."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyro_disco.images.io.blends import Histogram, can_round_to, has_blends
from pyro_disco.images.io.labels import MAX_CLASSES, SAVING_REMEDY, LabelCode
from pyro_disco.images.io.masks import (
    GREY_TO_COLOUR,
    Mask,
    greys_as_colours,
    pack_colours,
    read_whole_numbers,
)

OBJECTS_REMEDY = "pass objects=True or --objects"
_WHITES = (255, 65535)
_SWAPPED = "Check too that the images come first, and the masks second."
_HISTOGRAMS_AT_ONCE = 64
_MOST_SHOWN = 8
_SMALL = 64
_LEAST_VOID = 250


@dataclass
class Survey:
    """What the masks so far have shown. Each list may have an entry for each mask."""

    in_colour: list[Histogram] = field(default_factory=list)
    in_numbers: list[Histogram] = field(default_factory=list)
    in_adaptive_palette: list[Histogram] = field(default_factory=list)  # of their colours
    palettes: list[dict[int, int]] = field(default_factory=list)
    fixed_palettes: list[dict[int, int]] = field(default_factory=list)  # some of those
    # The names of masks.
    lossy: list[str] = field(default_factory=list)
    with_black_paint: list[str] = field(default_factory=list)
    with_0_as_no_data: list[str] = field(default_factory=list)

    def add(self, name: str, mask: Mask) -> None:
        if not mask.palette:
            _extend(
                self.in_colour if mask.is_colour else self.in_numbers, mask.values, mask.is_colour
            )
        else:
            self.palettes.append(mask.palette)
            if mask.has_adaptive_palette:
                _extend(self.in_adaptive_palette, mask.colours, is_colour=True)
            else:
                self.fixed_palettes.append(mask.palette)
        if mask.is_lossy:
            self.lossy.append(name)
        if mask.has_black_paint:
            self.with_black_paint.append(name)
        if mask.is_blank is not None and mask.header and mask.header.no_data == 0:
            self.with_0_as_no_data.append(name)

    @property
    def has_other_than_black(self) -> bool:
        in_numbers = any(histogram.values.any() for histogram in self.in_numbers)
        return in_numbers or bool(self.in_colour or self.palettes)

    @classmethod
    def joined(cls, surveys: list["Survey"]) -> "Survey":
        joined = cls()
        for survey in surveys:
            for name, findings in vars(survey).items():
                getattr(joined, name).extend(findings)
        return joined


def read_classes(classes: Any, ignore_label: int) -> tuple[np.ndarray, bool]:
    """The ``classes`` argument as sorted values, and whether those are colours."""
    values = read_whole_numbers("classes", classes)
    is_colour = values.shape[1:] == (3,)
    packed = pack_colours("classes", values) if is_colour else values.astype(np.int64)
    distinct = np.setdiff1d(packed, ignore_label)
    if packed.shape != distinct.shape or not 2 <= len(distinct) <= MAX_CLASSES:
        raise ValueError(
            f"classes must list 2 to {MAX_CLASSES} different numbers or RGB colours, without "
            f"ignore_label={ignore_label}, as in [0, 255]. It is {values.tolist()}."
        )
    return distinct, is_colour


def choose_code(survey: Survey, ignore_label: int, classes: Any) -> LabelCode:
    if classes is None and survey.with_black_paint and not survey.has_other_than_black:
        classes = [0, 255]
    if classes is not None:
        return _of_named_classes(survey, ignore_label, *read_classes(classes, ignore_label))
    if survey.lossy:
        raise ValueError(
            f"{survey.lossy[0]} was compressed with loss, as JPEG is, which adds values to its "
            f"classes. {SAVING_REMEDY}; or name the classes, as in classes=[0, 255] or --classes "
            f"0 255. {_SWAPPED}"
        )
    if ignore_label != 0:
        _check_blanks(survey)
    survey = _with_greys_as_numbers(survey, ignore_label)
    code = _of_palettes(survey, ignore_label) or _of_values(survey, ignore_label)
    _check_count(code)
    _check_void(code)
    for histograms in (survey.in_colour, survey.in_numbers, survey.in_adaptive_palette):
        is_colour = histograms is not survey.in_numbers
        if histograms and has_blends(Histogram.joined(histograms), is_colour, ignore_label):
            raise ValueError(
                f"labels holds {_listed(code)}, and most lie between others, as smoothing, "
                f"shrinking or JPEG leaves them. {SAVING_REMEDY}; or name the true classes, as in "
                f"classes=[0, 255] or --classes 0 255. {_SWAPPED}"
            )
    return code


def _extend(histograms: list[Histogram], values: np.ndarray, is_colour: bool) -> None:
    histograms.append(Histogram.of(values, is_colour))
    if len(histograms) > _HISTOGRAMS_AT_ONCE:
        histograms[:] = [Histogram.joined(histograms)]


def _of_named_classes(
    survey: Survey, ignore_label: int, classes: np.ndarray, is_colour: bool
) -> LabelCode:
    types = [histogram.values.dtype for histogram in survey.in_numbers] or [np.dtype(np.uint8)]
    dtype = np.result_type(*types)
    holds_them = not is_colour and np.array_equal(classes.astype(dtype), classes)
    unknown = [ignore_label] if ignore_label >= 0 else []
    return LabelCode(
        classes.astype(dtype) if holds_them else classes,
        ignore_label,
        is_colour,
        rounds_to=tuple(sorted(classes.tolist() + unknown)),
        reads_1_as_white=classes[0] == 0 and classes[1] in _WHITES and ignore_label != 1,
        blank_is_unknown=bool(survey.with_black_paint) and survey.has_other_than_black,
    )


def _check_blanks(survey: Survey) -> None:
    if survey.with_black_paint:
        raise ValueError(
            f"{survey.with_black_paint[0]} has black paint on a transparent layer, so what is "
            "transparent may be unlabelled or a class. If it is unlabelled, name the painted "
            "colours with classes= or --classes. If not, put a background of another colour under "
            "the paint."
        )
    if survey.with_0_as_no_data:
        raise ValueError(
            f"{survey.with_0_as_no_data[0]} declares 0 as no data, which may be unlabelled or the "
            "background. Pass ignore_label=0 or --ignore-label 0 if it is unlabelled, and else "
            "name it among classes= or --classes."
        )


def _with_greys_as_numbers(survey: Survey, ignore_label: int) -> Survey:
    """A grey mask that is saved as GIF gets a palette, and numbers that mean nothing."""
    if survey.fixed_palettes or not survey.in_adaptive_palette:
        return survey
    histogram = Histogram.joined(survey.in_adaptive_palette)
    greys, tints = np.divmod(histogram.values, GREY_TO_COLOUR)
    are_for_display = can_round_to(greys, is_colour=False) and ignore_label not in greys
    if tints.any() or (are_for_display and not survey.in_numbers):
        return survey
    in_numbers = [*survey.in_numbers, histogram._replace(values=greys.astype(np.uint8))]
    return replace(survey, in_numbers=in_numbers, in_adaptive_palette=[], palettes=[])


def _of_palettes(survey: Survey, ignore_label: int) -> LabelCode | None:
    """If all masks have one. A colour keeps its number in the first mask that shows it."""
    pairs = _pairs_of(survey.palettes)
    numbers = {number for number, _ in pairs}
    has_more_colours = len({colour for _, colour in pairs}) > len(numbers)
    if has_more_colours and _disagree(_pairs_of(survey.fixed_palettes)):
        raise ValueError(
            "The palettes of labels give one number several colours, so either may be the class. "
            "Name the numbers or the colours with classes= or --classes."
        )
    if not pairs or has_more_colours or survey.in_colour or survey.in_numbers:
        return None
    palette: dict[int, int] = {}
    for number, colour in pairs:
        if colour not in palette.values():
            unused = set(range(len(pairs) + 1)) - {*palette, ignore_label}
            palette[min(unused) if number in palette else number] = colour
    values = np.array(sorted(palette), np.min_scalar_type(max(palette)))
    classes = values[values != ignore_label]
    return LabelCode(classes, ignore_label, palette=tuple(sorted(palette.items())))


def _of_values(survey: Survey, ignore_label: int) -> LabelCode:
    pairs = _pairs_of(survey.palettes)
    is_colour = bool(survey.in_colour) or _disagree(pairs)
    found = [histogram.values for histogram in survey.in_numbers]
    if is_colour:
        found = [*map(greys_as_colours, found), *(part.values for part in survey.in_colour)]
    if pairs:
        numbers, colours = np.array(pairs).T
        found.append(colours if is_colour else numbers.astype(np.min_scalar_type(numbers.max())))
    values = np.unique(np.concatenate(found))
    return LabelCode(values[values != ignore_label], ignore_label, is_colour)


def _pairs_of(palettes: list[dict[int, int]]) -> list[tuple[int, int]]:
    return list(dict.fromkeys(pair for palette in palettes for pair in palette.items()))


def _disagree(pairs: list[tuple[int, int]]) -> bool:
    return any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))


def _check_count(code: LabelCode) -> None:
    count = len(code.classes)
    finding = (
        f"labels has {count:,} classes beside ignore_label={code.ignore_label}, and a field takes "
        f"2 to {MAX_CLASSES}."
    )
    if count < 2:
        raise ValueError(f"{finding} Check ignore_label, and label some of the background too.")
    if count > MAX_CLASSES:
        raise ValueError(
            f"{finding} If each object has its own number, {OBJECTS_REMEDY}. If the masks were "
            f"smoothed, name the true classes with classes= or --classes. {_SWAPPED}"
        )


def _check_void(code: LabelCode) -> None:
    """A value or two far from a run of small numbers, as 255 is in many public sets."""
    values = code.classes.astype(np.int64)
    run = values[(values >= 0) & (values < _LEAST_VOID)]
    far = np.setdiff1d(values, run)
    if code.is_colour or len(run) < 2 or len(far) not in (1, 2):
        return
    if run[-1] < min(max(_SMALL, 2 * len(run)), _LEAST_VOID - _SMALL):
        raise ValueError(
            f"labels holds {_listed(code)}, among which {' and '.join(map(str, far))} may be a "
            f"class or mean unknown. Pass ignore_label={far[-1]} or --ignore-label {far[-1]}, and "
            "give all unknown pixels that value; or name the classes with classes= or --classes. "
            "With classes=[0, 255], masks of 0 and 1 are read alike."
        )


def _listed(code: LabelCode) -> str:
    count = len(code.classes)
    return f"{count} values" if count > _MOST_SHOWN else f"the values {code.values.tolist()}"
