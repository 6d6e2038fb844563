"""What a sampler did."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, NullFormatter
from scipy.special import entr

from pyro_disco.diagnostics.draws import is_labels, is_run, read_draws
from pyro_disco.diagnostics.modes import Modes, find_modes
from pyro_disco.diagnostics.verdict import diagnose
from pyro_disco.mcmc.label_statistics import distinct_labels, label_statistics
from pyro_disco.plots.canvas import axes_or_new, show_map
from pyro_disco.runtime.checks import as_array

_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def plot_burn_in(source: Any, *, ax: Axes | None = None) -> Axes:
    """Each chain's energy, with the temperature, the warm-up, and the end of the burn-in by :func:`diagnose`."""
    draws = read_draws(source)
    if "energy" not in draws.stats:
        raise ValueError(
            "source has no energies. Pass the run of a field kernel, or use ArviZ's plot_trace."
        )
    traces = {
        name: np.hstack([draws.warmup_stats.get(name, kept[:, :0]), kept])
        for name, kept in draws.stats.items()
    }
    ax, num_warmup = axes_or_new(ax, (7, 3.6)), traces["energy"].shape[1] - draws.shape[1]
    ax.plot(traces["energy"].T, linewidth=0.8)
    handles: list[Any] = (
        [ax.axvspan(0, num_warmup, color="0.92", zorder=-1, label="warm-up")] if num_warmup else []
    )
    if (burn_in := diagnose(source).burn_in) is not None:
        handles.append(
            ax.axvline(burn_in, color="black", linestyle=":", label=f"burnt in by sweep {burn_in}")
        )
    if "temperature" in traces and np.ptp(traces["temperature"]):
        right = ax.twinx()
        handles += right.plot(
            traces["temperature"][0], color="0.4", linestyle="--", label="temperature"
        )
        right.set(ylabel="temperature", yscale="log")
        right.yaxis.set(major_formatter=_PLAIN, minor_formatter=NullFormatter())
    ax.set(xlabel="sweep", ylabel="energy of each chain")
    if handles:
        ax.legend(handles=handles, loc="upper right")
    return ax


def plot_marginals(
    source: Any, label: int | None = None, *, site: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each pixel's probability of ``label``: by default the second of two, or else its likeliest.

    :param source: what :func:`diagnose` takes, label images (draw, H, W), or probabilities (H, W, L).
    """
    probabilities, labels = _marginals(source, site)
    if label is None and len(labels) != 2:
        return show_map(
            ax, probabilities.max(2), "probability of the likeliest label", vmin=0, vmax=1
        )
    label = labels[1] if label is None else label
    if label not in labels:
        raise ValueError(f"source has no label {label}. Choose from {labels}.")
    return show_map(
        ax, probabilities[..., labels.index(label)], f"probability of label {label}", vmin=0, vmax=1
    )


def plot_entropy(source: Any, *, site: str | None = None, ax: Axes | None = None) -> Axes:
    """How uncertain each pixel's label is. ``source`` is as for :func:`plot_marginals`."""
    probabilities, labels = _marginals(source, site)
    bits = entr(probabilities).sum(2) / math.log(2)
    return show_map(
        ax, bits, "entropy (bits)", cmap="magma", vmin=0, vmax=math.log2(max(len(labels), 2))
    )


def plot_r_hat(source: Any, *, site: str | None = None, ax: Axes | None = None) -> Axes:
    """Each pixel's worst R-hat over its labels, outlined where the chains disagree. Grey pixels never change."""
    name, labels = _label_images(source, site)
    r_hat = label_statistics(labels)[0].clip(1, 2)
    ax = show_map(
        ax, r_hat, "R-hat", cmap="YlOrRd", norm=LogNorm(1, 2), ticks=[1, 1.1, 1.2, 1.5, 2]
    )
    is_bad = diagnose({name: labels}).disagreement.get(name)
    if is_bad is not None and is_bad.any():
        fine = np.pad(
            is_bad.repeat(4, 0).repeat(4, 1), 1
        )  # so that the outline follows the pixels' edges
        rows, columns = ((np.arange(size) - 0.5) / 4 - 0.5 for size in fine.shape)
        ax.contour(columns, rows, fine, [0.5], colors="black", linewidths=0.8)
    return ax


def plot_modes(source: Any, *, site: str | None = None, ax: Axes | None = None) -> Axes:
    """A gallery of the modes' centres with their weights: images side by side, or else profiles.

    :param source: what :func:`find_modes` takes or gives.
    """
    modes = source if isinstance(source, Modes) else find_modes(source, site)
    titles = [f"mode {number}: {weight:.0%}" for number, weight in enumerate(modes.weights)]
    if modes.centers.ndim == 3:
        ax = _gallery(modes.centers, titles, ax)
    else:
        ax, profiles = axes_or_new(ax, (5.5, 3.6)), modes.centers.reshape(len(titles), -1)
        for profile, title in zip(profiles, titles, strict=True):
            ax.plot(profile, "o-", label=title)
        ax.set(xlabel="coordinate", ylabel=f"centre of {modes.site or 'the draws'}")
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.legend()
    ax.set_title(
        "" if modes.reliable else "The weights are unreliable:\nchains seldom cross between modes",
        fontsize=10,
    )
    return ax


def _gallery(images: np.ndarray, titles: list[str], ax: Axes | None) -> Axes:
    (count, height, width), per_row = images.shape, min(len(images), 4)
    num_rows = math.ceil(count / per_row)
    ax = axes_or_new(ax, (max(2.2 * per_row, 5), 2.6 * num_rows))
    for number, (image, title) in enumerate(zip(images, titles, strict=True)):
        x, y = 1.1 * width * (number % per_row), 1.25 * height * (number // per_row)
        drawn = ax.imshow(
            image,
            vmin=images.min(),
            vmax=images.max(),
            extent=(x, x + width, y + height, y),
            interpolation="none",
        )
        ax.text(x + width / 2, y + 1.03 * height, title, ha="center", va="top")
    ax.set(xlim=(0, (1.1 * per_row - 0.1) * width), ylim=((1.25 * num_rows - 0.1) * height, 0))
    ax.set_axis_off()
    is_label = images.dtype.kind != "f"
    ticks = np.unique(images) if is_label and len(np.unique(images)) <= 12 else None
    ax.figure.colorbar(
        drawn, ax=ax, label="label" if is_label else "value", ticks=ticks, shrink=0.6
    )
    return ax


def _label_images(source: Any, site: str | None) -> tuple[str, np.ndarray]:
    """A site's name and its labels (chain, draw, H, W)."""
    fields = {
        name: values for name, values in read_draws(source).sites.items() if is_labels(values)
    }
    if site not in fields and (site is not None or len(fields) != 1):
        raise ValueError(
            f"Pass site= as one of source's sites with integer labels, which are {list(fields)}."
        )
    name = site or next(iter(fields))
    labels = fields[name]
    if labels.ndim < 4 or math.prod(labels.shape[2:-2]) > 1:
        raise ValueError(
            f"{name!r} has draws of shape {labels.shape}. Pass one image's, as {{name: (chain, draw, H, W)}}."
        )
    return name, labels.reshape(*labels.shape[:2], *labels.shape[-2:])


def _marginals(source: Any, site: str | None) -> tuple[np.ndarray, list[int]]:
    if not is_run(source):
        values = as_array("source", source)
        if is_labels(values):
            return _marginals({"source": values[None]}, None)
        if (
            values.ndim != 3
            or values.min() < 0
            or not np.isin(values.sum(2).round(2), (0, 1)).all()
        ):
            raise ValueError(
                "source must be integer labels (draw, H, W), or probabilities (H, W, L) that sum to 1."
            )
        return values, list(range(values.shape[2]))
    _, images = _label_images(source, site)
    labels = [0, 1] if images.min() >= 0 and images.max() <= 1 else distinct_labels(images).tolist()
    return np.stack([(images == label).mean((0, 1)) for label in labels], 2), labels
