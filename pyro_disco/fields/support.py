"""The support of a field, which tells whoever would make it continuous what to do instead."""

from typing import NoReturn

from torch.distributions import biject_to, constraints, transform_to


class Labellings(constraints.independent):
    def __init__(self, num_labels: int, event_dim: int) -> None:
        super().__init__(constraints.integer_interval(0, num_labels - 1), event_dim)


@biject_to.register(Labellings)
@transform_to.register(Labellings)
def _refuse(support: Labellings) -> NoReturn:
    raise ValueError(
        "A latent FactorGraph holds labels, which automatic guides and NUTS cannot move. Sum them "
        "out with marginalized(model), and give that to the guide too; or sample with Gibbs(model)."
    )
