"""The workloads in the peers' own terms."""

import itertools
import time

import numpy as np


def edge_list(unary, pairs):
    """The unaries (V, L), and each edge's two ends and table."""
    side = len(unary)
    ends = []
    tables = []
    rows, columns = np.indices((side, side))
    for (down, across), (stack, index) in pairs.items():
        inside = (rows + down < side) & (columns + across >= 0) & (columns + across < side)
        first = (rows * side + columns)[inside]
        ends.append(np.stack([first, first + down * side + across]))
        tables.append(stack.numpy()[index.numpy()[inside]])
    return unary.flatten(0, 1).numpy(), np.hstack(ends), np.concatenate(tables)


def spin_form(unary, pairs):
    """Fields, edges, couplings and the constant of the same energy over spins ±1."""
    unary, ends, tables = edge_list(unary, pairs)
    spins = np.array([-1.0, 1.0])
    fields = unary @ spins / 2
    np.add.at(fields, ends[0], tables.sum(2) @ spins / 4)
    np.add.at(fields, ends[1], tables.sum(1) @ spins / 4)
    return (
        fields,
        ends,
        tables @ spins @ spins / 4,
        unary.sum(dtype=float) / 2 + tables.sum(dtype=float) / 4,
    )


def dwave_annealer(unary, pairs):
    """A function from the sampler's options to the reads' energies."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    fields, ends, couplings, constant = spin_form(unary, pairs)
    model = dimod.BinaryQuadraticModel.from_numpy_vectors(
        fields, (*ends, couplings), constant, "SPIN"
    )
    return lambda **options: SimulatedAnnealingSampler().sample(model, **options).record.energy


def _colours(side, offsets):
    """The fewest colours of the form (a·row + b·column) mod n."""
    rows, columns = np.indices((side, side))
    for count in itertools.count(2):
        for a, b in itertools.product(range(count), repeat=2):
            if all((a * down + b * across) % count for down, across in offsets):
                return [
                    np.flatnonzero((a * rows + b * columns) % count == colour)
                    for colour in range(count)
                ]
    return None


def thrml_sampler(unary, pairs, num_sweeps):
    """Pack thrml's program. The result runs block Gibbs sampling, compiling on its first call."""
    import jax
    import jax.numpy as jnp
    import thrml
    from thrml import models

    side, _, num_labels = unary.shape
    binary = num_labels == 2
    nodes = [(thrml.SpinNode if binary else thrml.CategoricalNode)() for _ in range(side * side)]

    def block(numbers):
        return thrml.Block([nodes[number] for number in numbers])

    if binary:
        singles, ends, doubles, _ = spin_form(unary, pairs)
        factor = models.SpinEBMFactor
        conditional = models.SpinGibbsConditional()
        dtype = bool
    else:
        singles, ends, doubles = edge_list(unary, pairs)
        factor = models.SquareCategoricalEBMFactor
        conditional = models.CategoricalGibbsConditional(num_labels)
        dtype = jnp.uint8
    everything = thrml.Block(nodes)
    blocks = [block(colour) for colour in _colours(side, pairs)]
    factors = [
        factor([everything], jnp.asarray(-singles)),
        factor([block(end) for end in ends], jnp.asarray(-doubles)),
    ]
    program = thrml.FactorSamplingProgram(
        thrml.BlockGibbsSpec(blocks, []), [conditional] * len(blocks), factors, []
    )
    start = [jnp.zeros(len(members), dtype) for members in blocks]
    schedule = thrml.SamplingSchedule(num_sweeps, 1, 1)
    run = jax.jit(
        lambda key: thrml.sample_states(key, program, schedule, start, [], [everything])[0]
    )
    return lambda: np.asarray(run(jax.random.key(0))).reshape(side, side)


def numpyro_sweep_time(start, image, coupling, noise, num_sweeps=2):
    """Of ``DiscreteHMCGibbs`` below a 5×5 box blur, once it is compiled."""
    import jax
    import numpyro
    from jax.scipy.signal import convolve2d
    from numpyro.distributions import Bernoulli, Normal
    from numpyro.infer import HMC, DiscreteHMCGibbs

    def model():
        numpyro.sample("unused", Normal())  # the kernel needs a continuous latent
        z = numpyro.sample("z", Bernoulli(0.5).expand(start.shape))
        agreements = (z[1:] == z[:-1]).sum() + (z[:, 1:] == z[:, :-1]).sum()
        numpyro.factor("prior", coupling * agreements)
        blurred = convolve2d(z.astype(float), np.full((5, 5), 1 / 25, np.float32), "same")
        numpyro.sample("x", Normal(blurred, noise), obs=image)

    inner = HMC(model, num_steps=1, trajectory_length=None)
    kernel = DiscreteHMCGibbs(inner, modified=True)
    state = kernel.init(jax.random.PRNGKey(0), 0, None, (), {})
    step = jax.jit(lambda state: kernel.sample(state, (), {})).lower(state).compile()
    begin = time.perf_counter()
    for _ in range(num_sweeps):
        state = jax.block_until_ready(step(state))
    return (time.perf_counter() - begin) / num_sweeps
