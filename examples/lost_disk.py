"""Train CartPole on a machine that is taken away twice, disk and all, and end with one history.

    python examples/lost_disk.py [URL]

The model's checkpoint and the run's mirror are in the bucket, which by default is a new folder
here. It needs the extras `mirror` and `demo`.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from obstore.store import from_url

import steptally

GENERATIONS, POPULATION, ELITE = 30, 12, 3
SAVE_EVERY = 5
LOST_AT = (8, 22)


def play(env: gymnasium.Env, weights: np.ndarray, seed: int) -> int:
    observation, _ = env.reset(seed=seed)
    for steps in range(1, 200):
        observation, _, has_fallen, *_ = env.step(int(observation @ weights > 0))
        if has_fallen:
            return steps
    return 200


def train(url: str, disk: str, lost_at: int | None) -> None:
    """The cross-entropy method, from the bucket's last checkpoint if there is one."""
    models, env = from_url(url), gymnasium.make("CartPole-v1")
    saved = {"weights": [0.0] * 4, "mark": 0}  # With no checkpoint, it starts over at step 0.
    with suppress(FileNotFoundError):
        saved = json.loads(bytes(models.get("model.json").bytes()))
    weights = np.array(saved["weights"])

    mirror = f"{url}/cartpole"
    with steptally.EventStorage(disk, mirror=mirror, resume=saved["mark"]) as storage:
        print(f"Training from generation {storage.iter}.", flush=True)
        for generation in range(storage.iter, GENERATIONS):
            if generation == lost_at:
                os.kill(os.getpid(), signal.SIGKILL)
            noise = np.random.default_rng(generation).normal(size=(POPULATION, 4))
            candidates = weights + noise / (1 + generation)
            returns = np.array([play(env, each, generation) for each in candidates])
            weights = candidates[np.argsort(returns)[-ELITE:]].mean(axis=0)
            storage.log({"return": returns.mean()})
            if storage.iter % SAVE_EVERY == 0:
                mark = storage.checkpoint_sync()  # First: the model must not outrun its logs.
                state = {"weights": weights.tolist(), "mark": mark}
                models.put("model.json", json.dumps(state).encode())


def main(url: str | None = None) -> None:
    url = url or f"file://{Path(tempfile.mkdtemp(prefix='bucket-', dir='.')).absolute()}"
    for lost_at in (*LOST_AT, None):
        disk = tempfile.mkdtemp()
        arguments = url, disk, lost_at
        machine = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        machine.start()
        machine.join()
        shutil.rmtree(disk, ignore_errors=True)
        if lost_at:
            print(f"The machine and its disk were lost at generation {lost_at}.", flush=True)

    run = steptally.open_run(f"{url}/cartpole")
    steps, returns = run.series("return")
    assert steps == list(range(GENERATIONS))
    print(
        f"{len(run.attempts)} attempts, one history: return {returns[0]:.0f} to {returns[-1]:.0f}."
    )
    print(f"See it with: steptally plot {run.path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
