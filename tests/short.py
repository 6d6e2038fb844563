"""A tiny field's fit is nearly all overhead of steps, so most tests take fewer of them."""

from pyro_disco.segmentation.encoder import checkpoints
from pyro_disco.segmentation.encoder.checkpoints import find_backbone


def shorten_training(monkeypatch):
    monkeypatch.setattr("pyro_disco.trees.training.refinement.CHECKPOINTS", (10, 40))
    monkeypatch.setattr("pyro_disco.trees.training.boosting.MAX_ROUNDS", 12)
    monkeypatch.setattr("pyro_disco.trees.training.oblivious.MAX_ROUNDS", 25)
    monkeypatch.setattr("pyro_disco.trees.training.trials.NUM_ROUNDS", 6)
    monkeypatch.setattr("pyro_disco.trees.training.selection._MAX_TRIALS", 2)
    monkeypatch.setattr("pyro_disco.segmentation.unet.training._FEWEST_STEPS", 40)
    monkeypatch.setattr("pyro_disco.segmentation.unet.training._MOST_STEPS", 40)
    monkeypatch.setattr("pyro_disco.segmentation.unet.stages._STAGES", (0.5, 1))
    monkeypatch.setattr("pyro_disco.segmentation.unet.crops._PIXELS_PER_BATCH", 4096)
    monkeypatch.setattr("pyro_disco.images.draws.noise_fit._MOST_SCORINGS", 12)
    monkeypatch.setattr("pyro_disco.simulation.training._LEAST_STEPS", 300)


def leave_out_default_encoder(monkeypatch):
    def find(encoder):
        return None if encoder == checkpoints.AUTO else find_backbone(encoder)

    monkeypatch.setattr(checkpoints, "find_backbone", find)
