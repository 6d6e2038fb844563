"""Which weights a score trains, and whether they are the ones in Pyro's parameter store."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor, nn

from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.scopes import traced_parameters

_AFTER_LOADING = (
    "After loading a parameter store, call pyro.module(..., update_module_params=True)."
)


def trains_a_network(draws: Tensor, latents: Sequence[Tensor]) -> bool:
    """Whether the draws depend on a module's weights, other than through the latents."""
    return any(isinstance(leaf, nn.Parameter) for leaf in _leaves([draws], latents))


def check_weights_are_loaded(network: nn.Module) -> None:
    """Before a prediction. ``pyro.module`` does not copy stored weights into a new network."""
    if torch.is_grad_enabled():  # SVI has its own check
        return
    for site in traced_parameters():
        offered: Any = site["args"][1] if len(site["args"]) > 1 else None
        is_ours = isinstance(offered, nn.Parameter) and offered in set(network.parameters())
        if is_ours and site["value"] is not offered and not torch.equal(site["value"], offered):
            raise ValueError(
                f"The net does not have the weights that the parameter store holds as "
                f"{site['name']!r}. {_AFTER_LOADING} After making a net anew, call "
                "pyro.clear_param_store()."
            )


def check_weights_are_registered(model_trace: Trace, guide_trace: Trace) -> None:
    """SVI steps only what is in the parameter store, where an older net may hold the names."""
    sites: list[Any] = [*model_trace.nodes.values(), *guide_trace.nodes.values()]
    registered = _leaves([site["value"] for site in sites if site["type"] == "param"])
    used = _leaves([site["fn"].log_density for site in sites if isinstance(site.get("fn"), Scored)])
    if count := sum(isinstance(leaf, nn.Parameter) for leaf in used - registered):
        raise ValueError(
            f"SVI will not train {count} weight tensors that the score depends on. Call "
            "pyro.module(name, net) with a name for each net, and pyro.clear_param_store() after "
            f"making a net anew. {_AFTER_LOADING} If they are meant to stay fixed, call "
            ".requires_grad_(False).eval()."
        )


def _leaves(tensors: list[Any], stops: Sequence[Tensor] = ()) -> set[Tensor]:
    """The tensors in which the gradients of these would end, if they did not pass ``stops``."""
    tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    leaves = {t for t in tensors if t.is_leaf}
    pending = [t.grad_fn for t in tensors]
    visited = {None, *(stop.grad_fn for stop in stops)}
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves - set(stops)
