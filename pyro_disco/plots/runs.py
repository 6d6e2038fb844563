"""What a sampler did."""

import math

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, NullFormatter
from numpy.typing import ArrayLike
from scipy.special import entr
from torch import Tensor

from pyro_disco.diagnostics.draws import (
    Draws,
    Source,
    is_labels,
    is_run,
    read_draws,
    with_log_density,
)
from pyro_disco.diagnostics.modes.search import Modes, find_modes
from pyro_disco.diagnostics.report.verdict import diagnose, diagnose_draws
from pyro_disco.mcmc.label_statistics import distinct_labels, label_statistics
from pyro_disco.plots.canvas import axes_or_new, show_map
from pyro_disco.plots.parameters import plot_r_hat_of_parameters
from pyro_disco.runtime.checks import as_array

_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def plot_burn_in(source: Source, *, ax: Axes | None = None) -> Axes:
    """Each chain's energy, with the temperature, the warm-up, and the end of the burn-in.

    A run without a field shows minus its log density.

    :param source: a finished MCMC, or an ArviZ object made from one.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    draws = with_log_density(source, read_draws(source))
    if not {"energy", "lp"} & draws.stats.keys():
        raise ValueError(
            "source has no energies or log densities. Pass the run itself, or use ArviZ's "
            "plot_trace."
        )
    energies = -_with_warmup(draws, "lp") if "lp" in draws.stats else _with_warmup(draws, "energy")
    num_warmup = energies.shape[1] - draws.shape[1]
    burn_in = diagnose_draws(draws).burn_in

    ax = axes_or_new(ax, (7, 3.6))
    ax.plot(energies.T, linewidth=0.8)
    handles: list[Artist] = []
    if num_warmup:
        handles.append(ax.axvspan(0, num_warmup, color="0.92", zorder=-1, label="warm-up"))
    if burn_in is not None:
        label = f"burnt in by sweep {burn_in}"
        handles.append(ax.axvline(burn_in, color="black", linestyle=":", label=label))
    if "temperature" in draws.stats:
        handles += _plot_temperature(ax, _with_warmup(draws, "temperature"))
    ax.set(xlabel="sweep", ylabel="energy of each chain")
    if handles:
        ax.legend(handles=handles, loc="upper right")
    return ax


def _with_warmup(draws: Draws, name: str) -> np.ndarray:
    kept = draws.stats[name]
    warmup = draws.warmup_stats.get(name, kept[:, :0])
    return np.hstack([warmup, kept])


def _plot_temperature(ax: Axes, temperatures: np.ndarray) -> list[Artist]:
    if not np.ptp(temperatures):
        return []
    right = ax.twinx()
    lines = right.plot(temperatures[0], color="0.4", linestyle="--", label="temperature")
    right.set(ylabel="temperature", yscale="log")
    right.yaxis.set(major_formatter=_PLAIN, minor_formatter=NullFormatter())
    return list(lines)


def plot_marginals(
    source: Source | ArrayLike | Tensor,
    label: int | None = None,
    *,
    site: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each pixel's probability of a label.

    :param source: what :func:`~pyro_disco.diagnose` takes, label images (draw, H, W), or
        probabilities (H, W, L).
    :param label: by default the second of two, or else each pixel's likeliest.
    :param site: the name of the site to show, if several hold labels.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    probabilities, labels = _marginals(source, site)
    if label is None and len(labels) != 2:
        title = "probability of the likeliest label"
        return show_map(ax, probabilities.max(2), title, vmin=0, vmax=1)
    label = labels[1] if label is None else label
    if label not in labels:
        raise ValueError(f"source has no label {label}. Choose from {labels}.")
    shown = probabilities[..., labels.index(label)]
    return show_map(ax, shown, f"probability of label {label}", vmin=0, vmax=1)


def plot_entropy(
    source: Source | ArrayLike | Tensor, *, site: str | None = None, ax: Axes | None = None
) -> Axes:
    """How uncertain each pixel's label is, in bits.

    :param source: what :func:`~pyro_disco.diagnose` takes, label images (draw, H, W), or
        probabilities (H, W, L).
    :param site: the name of the site to show, if several hold labels.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    probabilities, labels = _marginals(source, site)
    bits = entr(probabilities).sum(2) / math.log(2)
    most_bits = math.log2(max(len(labels), 2))
    return show_map(ax, bits, "entropy (bits)", cmap="magma", vmin=0, vmax=most_bits)


def plot_r_hat(source: Source, *, site: str | None = None, ax: Axes | None = None) -> Axes:
    """Each pixel's worst R-hat over its labels, outlined where the chains disagree.

    Grey pixels never change. Without a label image, it shows the worst parameters.

    :param source: a finished MCMC, an ArviZ object, or {name: array (chain, draw, ...)}.
    :param site: the name of the site to show, if several hold labels.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    draws = read_draws(source)
    chosen = {name: values for name, values in draws.sites.items() if site in (None, name)}
    if chosen and not any(is_labels(values) and values.ndim > 3 for values in chosen.values()):
        return plot_r_hat_of_parameters(chosen, ax)
    name, labels = _label_images(source, site)
    r_hat, _ = label_statistics(labels)
    ticks = [1, 1.1, 1.2, 1.5, 2]
    ax = show_map(ax, r_hat.clip(1, 2), "R-hat", cmap="YlOrRd", norm=LogNorm(1, 2), ticks=ticks)
    is_bad = diagnose({name: labels}).disagreement.get(name)
    if is_bad is not None and is_bad.any():
        _outline(ax, is_bad)
    return ax


def _outline(ax: Axes, mask: np.ndarray) -> None:
    fine = np.pad(mask.repeat(4, 0).repeat(4, 1), 1)  # so that the line follows the pixels' edges
    rows, columns = ((np.arange(size) - 0.5) / 4 - 0.5 for size in fine.shape)
    ax.contour(columns, rows, fine, [0.5], colors="black", linewidths=0.8)


def plot_modes(
    source: Modes | Source | ArrayLike | Tensor, *, site: str | None = None, ax: Axes | None = None
) -> Axes:
    """A gallery of the modes' centres with their weights: images side by side, or else profiles.

    :param source: what :func:`~pyro_disco.find_modes` takes or gives.
    :param site: the name of the site to show; by default, the one that has the most modes.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    modes = source if isinstance(source, Modes) else find_modes(source, site)
    titles = [f"mode {number}: {weight:.0%}" for number, weight in enumerate(modes.weights)]
    if modes.centers.ndim == 3:
        ax = _gallery(modes.centers, titles, ax)
    else:
        ax = axes_or_new(ax, (5.5, 3.6))
        profiles = modes.centers.reshape(len(titles), -1)
        for profile, title in zip(profiles, titles, strict=True):
            ax.plot(profile, "o-", label=title)
        ax.set(xlabel="coordinate", ylabel=f"centre of {modes.site or 'the draws'}")
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.legend()
    caveat = "The weights are unreliable:\nchains seldom cross between modes"
    ax.set_title("" if modes.reliable else caveat, fontsize=10)
    return ax


def _gallery(images: np.ndarray, titles: list[str], ax: Axes | None) -> Axes:
    count, height, width = images.shape
    per_row = min(count, 4)
    num_rows = math.ceil(count / per_row)
    ax = axes_or_new(ax, (max(2.2 * per_row, 5), 2.6 * num_rows))
    for number, (image, title) in enumerate(zip(images, titles, strict=True)):
        row, column = divmod(number, per_row)
        x = 1.1 * width * column
        y = 1.25 * height * row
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


def _label_images(source: object, site: str | None) -> tuple[str, np.ndarray]:
    """A site's name and its labels (chain, draw, H, W)."""
    draws = read_draws(source)
    labelled = [name for name, values in draws.sites.items() if is_labels(values)]
    fields = {
        name: draws.sites[name] for name in labelled if name == site or name not in draws.derived
    }
    if not fields:
        raise ValueError(
            "This plot needs a site of integer labels (chain, draw, H, W), and source has none. "
            "For continuous sites, use plot_r_hat, plot_modes or ArviZ's plots."
        )
    if site not in fields and (site is not None or len(fields) != 1):
        raise ValueError(
            f"Pass site= as one of source's sites with integer labels, which are {list(fields)}."
        )
    name = site or next(iter(fields))
    labels = fields[name]
    if labels.ndim < 4 or math.prod(labels.shape[2:-2]) > 1:
        raise ValueError(
            f"{name!r} has draws of shape {labels.shape}. Pass one image's, as "
            "{name: (chain, draw, H, W)}."
        )
    return name, labels.reshape(*labels.shape[:2], *labels.shape[-2:])


def _marginals(source: object, site: str | None) -> tuple[np.ndarray, list[int]]:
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
                "source must be integer labels (draw, H, W), or probabilities (H, W, L) that sum "
                "to 1."
            )
        return values, list(range(values.shape[2]))
    _, images = _label_images(source, site)
    labels = [0, 1] if images.min() >= 0 and images.max() <= 1 else distinct_labels(images).tolist()
    shares = [(images == label).mean((0, 1)) for label in labels]
    return np.stack(shares, 2), labels
