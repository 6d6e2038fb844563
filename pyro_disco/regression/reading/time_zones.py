"""Put zoned times on the clock of training's zone, which is what daily and weekly habits follow."""

import re
from collections.abc import Collection
from datetime import UTC, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

_HOUR = 3600
_FARTHEST = 9e9  # seconds from 1970 that pandas can convert in any unit
_FIX = "as by pandas.to_datetime(column, utc=True).dt.tz_convert('Europe/Paris')"


def learn_zone(what: str, zones: Collection[tzinfo | None]) -> str | None:
    """The name of the one zone of a column's times, or None if they have none."""
    names = {None if zone is None else _name_of(what, zone) for zone in zones}
    if len(names) > 1:
        raise ValueError(
            f"{what} mixes times of the zones {sorted(map(str, names))[:4]}. Convert them to the "
            f"one whose clock matters, {_FIX}."
        )
    return next(iter(names), None)


def _name_of(what: str, zone: tzinfo) -> str:
    if (offset := zone.utcoffset(None)) is not None:
        return str(timezone(offset))
    # zoneinfo, pytz and dateutil each keep the name in a place of their own.
    path = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", repr(zone))
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or (path and path[1])
    try:
        zone_named(name or "")
    except (ValueError, KeyError):
        raise ValueError(f"{what} has a time zone without a name. Give it one, {_FIX}.") from None
    return str(name)


def zone_named(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    return pd.Timestamp(0, tz=name).tzinfo if re.match("UTC[-+]", name) else ZoneInfo(name)


def offsets_at(instants: np.ndarray, zone: tzinfo) -> np.ndarray:
    """How far the zone's clock is ahead of UTC. Both are in seconds."""
    whole = np.floor(np.nan_to_num(instants).clip(-_FARTHEST, _FARTHEST)).astype(np.int64)
    times = pd.DatetimeIndex(whole.astype("M8[s]"))
    local = times.tz_localize(UTC).tz_convert(zone).tz_localize(None)
    return (local - times).total_seconds().to_numpy()


def on_the_clock(
    what: str, instants: np.ndarray, offsets: np.ndarray, zone: str | None
) -> np.ndarray:
    """Seconds on the zone's clock, of instants that were given with these offsets from UTC."""
    if zone is None:
        raise ValueError(
            f"{what} has a time zone, but had none in training. Put it on training's clock, as by "
            ".dt.tz_convert('Europe/Paris').dt.tz_localize(None)."
        )
    ahead = offsets_at(instants, zone_named(zone))
    if re.match("UTC[-+]", zone) and ((abs(offsets - ahead) == _HOUR) & (offsets != 0)).any():
        raise ValueError(
            f"{what} had the fixed offset {zone} in training, and is now an hour off it. That may "
            f"be a change of the clocks or another place. Fit with a named zone, {_FIX}."
        )
    return instants + ahead
