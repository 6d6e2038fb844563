"""A run's diagnostics, as a dict that prints in a few lines."""

from typing import Any

import numpy as np


class Diagnostics(dict):
    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{key:<{width}}  {_summary(key, value)}" for key, value in self.items())


def _summary(key: str, value: dict[str, Any]) -> str:
    if "r_hat" in value:
        r_hat, n_eff = (np.asarray(value[name]).ravel() for name in ("r_hat", "n_eff"))
        if np.isnan(r_hat).all():
            return "never changes"
        return f"r_hat up to {np.nanmax(r_hat):.3f}, n_eff from {np.nanmin(n_eff):.0f}"
    by_chain = list(value.values())
    if key == "divergences":
        return f"{sum(map(len, by_chain))} in all"
    if isinstance(by_chain[0], dict):
        return str(by_chain[0])
    numbers = np.asarray(by_chain, float)
    known = numbers[~np.isnan(numbers)]
    shape = f", in {numbers.shape[1:]} for each chain" if numbers.ndim > 1 else ""
    return f"{known.min():.4g} to {known.max():.4g}{shape}" if len(known) else "not measured"
