"""Take the better of two labellings separately in each connected region where they differ."""

import numpy as np

from pyro_disco.fields.compiled.layout import Pairwise, weight_of
from pyro_disco.runtime.jit import compiled


@compiled
def fuse(
    graph: Pairwise,
    size: int,
    best: np.ndarray,
    offered: np.ndarray,
    totals: np.ndarray,
    graphs: np.ndarray,
) -> None:
    """Improve the flat labels ``best`` in ``graphs``. ``totals`` gains the changes in energy."""
    unary, starts, neighbours, rows, tables, weights = graph
    region = np.empty(size, np.uint32)
    is_seen = np.empty(size, np.bool_)
    for number in graphs:
        first = number * size
        is_seen[:] = False
        for seed in range(first, first + size):
            if best[seed] == offered[seed] or is_seen[seed - first]:
                continue
            region[0] = seed
            is_seen[seed - first] = True
            num_found = 1
            num_done = 0
            change = 0.0
            while num_done < num_found:
                v = region[num_done]
                num_done += 1
                change += np.float64(unary[v, offered[v]]) - unary[v, best[v]]
                for slot in range(starts[v], starts[v + 1]):
                    u = neighbours[slot]
                    after = np.float64(tables[rows[slot], offered[u], offered[v]])
                    before = tables[rows[slot], best[u], best[v]]
                    is_inside = best[u] != offered[u]
                    share = 0.5 if is_inside else 1.0  # a factor inside is met from both ends
                    change += share * weight_of(weights, slot) * (after - before)
                    if is_inside and not is_seen[u - first]:
                        is_seen[u - first] = True
                        region[num_found] = u
                        num_found += 1
            if change < 0:
                totals[number] += change
                for v in region[:num_found]:
                    best[v] = offered[v]
