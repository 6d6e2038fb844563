"""A tiny field's fit is nearly all overhead of steps, so most tests take fewer of them."""


def shorten_training(monkeypatch):
    monkeypatch.setattr("pyro_disco.trees.training.refinement.CHECKPOINTS", (10, 40))
    monkeypatch.setattr("pyro_disco.trees.training.boosting.MAX_ROUNDS", 12)
    monkeypatch.setattr("pyro_disco.trees.training.oblivious.MAX_ROUNDS", 25)
    monkeypatch.setattr("pyro_disco.trees.training.trials.NUM_ROUNDS", 6)
    monkeypatch.setattr("pyro_disco.trees.training.selection._MAX_TRIALS", 2)
    monkeypatch.setattr("pyro_disco.segmentation.unet.training._FEWEST_STEPS", 50)
    monkeypatch.setattr("pyro_disco.segmentation.unet.training._MOST_STEPS", 50)
    monkeypatch.setattr("pyro_disco.images.draws.calibration._MOST_SCORINGS", 12)
