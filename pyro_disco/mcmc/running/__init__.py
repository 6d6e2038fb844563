"""Run chains: the runner, the state of a run, its workers and its kept draws."""
