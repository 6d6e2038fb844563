"""A Metropolis–Hastings jump that is a fresh draw where the density is Gaussian.

It proposes one Newton step plus noise. Given the labels of an image, a few parameters are nearly
Gaussian, and the jump then does in two runs of the model what takes NUTS ten or twenty.
"""

import numpy as np

from pyro_disco.mcmc.model.conditional import Conditional, Point, made_positive, root_of_covariance

# Going a little past the mean makes up for the labels, which hold the latents back (Adler 1981).
OVERSHOOT = 0.3
_FIRST_SPACING = 0.01
_WIDEST = 100.0  # sd, as a multiple of a latent's size
_MOST_SHORTENINGS = 6


class NewtonJump:
    def __init__(self, density: Conditional, rng: np.random.Generator) -> None:
        self._density = density
        self._rng = rng
        self.root = _FIRST_SPACING * np.eye(density.size)  # of the covariance
        self._precisions: list[np.ndarray] = []

    def measure_curvature(self, point: Point, *, forget: bool) -> None:
        """From gradients one sd either side, and averaged with earlier ones unless ``forget``."""
        changes = []
        for direction in self.root.T:
            above = self._density.at(point.position + direction)
            below = self._density.at(point.position - direction)
            if min(above.log_density, below.log_density) == -np.inf:
                self.root = self.root / 4
                return
            changes.append((below.gradient - above.gradient) / 2)
        precision = made_positive(np.linalg.solve(self.root.T, np.stack(changes)))
        self._precisions = [precision] if forget else [*self._precisions, precision]
        widest = _WIDEST * np.maximum(abs(point.position), 1)
        self.root = root_of_covariance(np.mean(self._precisions, 0), widest)

    def _propose(self, point: Point, overshoot: float) -> tuple[Point, float]:
        """A proposal, and its chance of being accepted."""
        noise = self._rng.standard_normal(self._density.size)
        spread = np.sqrt(1 - overshoot**2)
        step = (1 + overshoot) * self.root.T @ point.gradient + spread * noise
        proposal = self._density.at(point.position + self.root @ step)
        noise_back = (step + (1 + overshoot) * self.root.T @ proposal.gradient) / spread
        log_ratio = proposal.log_density - point.log_density
        log_ratio += (noise @ noise - noise_back @ noise_back) / 2
        return proposal, float(np.exp(min(log_ratio, 0)))

    def jump(self, point: Point) -> tuple[Point, float]:
        proposal, chance = self._propose(point, OVERSHOOT)
        return proposal if self._rng.random() < chance else point, chance

    def climb(self, point: Point) -> tuple[Point, float]:
        """For the warm-up. It also takes any way up, since far out a true jump is refused."""
        proposal, chance = self._propose(point, 0.0)
        if proposal.log_density > point.log_density or self._rng.random() < chance:
            return proposal, chance
        whitened = self.root.T @ point.gradient
        if whitened @ whitened > 4 * self._density.size:  # else it is in the bulk already
            for shortening in range(1, _MOST_SHORTENINGS + 1):
                nearer = self._density.at(point.position + self.root @ whitened / 3**shortening)
                if nearer.log_density > point.log_density:
                    return nearer, chance
        return point, chance
