"""Sixteen asyncio actors and a learner balance CartPole, and log through steptally.

    python examples/actor_learner.py [DIRECTORY]

Kill it at any time and start it again: it goes on from its last checkpoint. Every episode has a
seed of its own, so the learning curves come out the same as if it had never been killed.
"""

import argparse
import asyncio
import json
import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from steptally import EventStorage

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Config:
    environment: str = "CartPole-v1"
    actors: int = 16
    discount: float = 0.99
    kl_per_update: float = 0.0003
    seed: int = 0


@dataclass
class Episode:
    states: Array
    actions: Array

    @property
    def total_reward(self) -> int:
        return len(self.actions)  # CartPole pays 1 for each step.


async def play(
    env: gymnasium.Env, weights: Array, seed: int, step_log: EventStorage | None
) -> Episode:
    """Play one episode with a logistic policy."""
    random = np.random.default_rng([seed, 1])  # The plain seed is the environment's.
    state, _ = env.reset(seed=seed)
    states, actions, is_over = [], [], False
    while not is_over:
        push_right = 0.5 + 0.5 * math.tanh(state @ weights / 2)
        action = int(random.random() < push_right)
        states.append(state)
        actions.append(action)
        state, reward, has_fallen, is_out_of_time, _ = env.step(action)
        is_over = has_fallen or is_out_of_time
        if step_log is not None:
            step_log.log({"action": action, "push_right": push_right, "reward": reward})
        await asyncio.sleep(0)  # Where a real actor waits for its simulator or its model.
    return Episode(np.array(states, dtype=float), np.array(actions, dtype=float))


def solve(matrix: Array, vector: Array) -> Array:
    return np.linalg.solve(matrix + 1e-6 * np.eye(len(vector)), vector)  # Never singular.


def improve(weights: Array, batch: list[Episode], config: Config, storage: EventStorage) -> Array:
    """Take one natural policy gradient step."""
    states = np.concatenate([episode.states for episode in batch])
    actions = np.concatenate([episode.actions for episode in batch])
    steps_left = np.concatenate([np.arange(episode.total_reward, 0, -1) for episode in batch])
    age = np.concatenate([np.arange(episode.total_reward) for episode in batch]) / 500
    returns = (1 - config.discount**steps_left) / (1 - config.discount)
    features = np.column_stack([states, states**2, np.vander(age, 5)])
    advantages = returns - features @ solve(features.T @ features, features.T @ returns)

    push_right = 0.5 + 0.5 * np.tanh(states @ weights / 2)
    scores = (actions - push_right)[:, None] * states
    gradient = scores.T @ advantages / len(states)
    direction = solve(scores.T @ scores / len(states), gradient)
    step_size = math.sqrt(2 * config.kl_per_update / (gradient @ direction + 1e-12))
    storage.observe("advantage", advantages, std=True)
    storage.observe("push_right", push_right, states[:, 2] > 0)  # While the pole leans right.
    storage.put("gradient_norm", np.linalg.norm(gradient))
    return weights + step_size * direction


def draw(episode: Episode) -> NDArray[np.uint8]:
    """Draw a long exposure of the cart and its pole, from blue at the start to red at the end."""
    pixels = np.full((120, 400, 3), 255, np.uint8)
    pixels[106] = 0
    pole = np.arange(90)
    for index, (position, _, angle, _) in enumerate(episode.states):
        progress, cart = index / len(episode.states), round(200 + 70 * position)
        colour = (255 * progress, 80, 255 * (1 - progress))
        pixels[96:106, cart - 12 : cart + 12] = colour
        rows, columns = 96 - pole * np.cos(angle), cart + pole * np.sin(angle)
        pixels[rows.astype(int), columns.astype(int)] = colour
    return pixels


class Trainer:
    """The root's step counts updates; the stream "episodes" counts episodes."""

    def __init__(self, storage: EventStorage, config: Config, weights: Array) -> None:
        self.storage = storage
        self.config = config
        self.weights = weights
        self.seeds: asyncio.Queue[int] = asyncio.Queue()
        self.played: asyncio.Queue[Episode] = asyncio.Queue()

    async def act(self, log_every_step: bool) -> None:
        storage, env = self.storage, gymnasium.make(self.config.environment)
        episodes = storage.stream("episodes")
        step_log = storage.stream("steps") if log_every_step else None
        with storage.scope("actor"):  # For this task only: the learner's keys are not touched.
            while True:
                seed = await self.seeds.get()
                with storage.timer("episode_seconds", quantiles=(0.5, 0.99), window=100):
                    episode = await play(env, self.weights, seed, step_log)
                episodes.log({"return": episode.total_reward})
                storage.observe("return", episode.total_reward, std=True, quantiles=(0.1, 0.9))
                storage.count("env_steps", len(episode.actions))
                await storage.drain()  # If the disk falls behind, wait here and not in log().
                self.played.put_nowait(episode)

    async def update(self) -> None:
        storage, actors = self.storage, self.config.actors
        for actor in range(actors):
            self.seeds.put_nowait((self.config.seed << 32) + storage.iter * actors + actor)
        batch = [await self.played.get() for _ in range(actors)]
        if storage.iter % 10 == 0:
            self.show(batch)
        with storage.scope("learner"), storage.timer("update_seconds"):
            self.weights = improve(self.weights, batch, self.config, storage)
        storage.step()  # One row, with the learner's aggregates and the actors'.

    def show(self, batch: list[Episode]) -> None:
        storage, best = self.storage, max(batch, key=lambda episode: episode.total_reward)
        storage.put_histogram("pole_angle", np.concatenate([e.states[:, 2] for e in batch]))
        storage.put_image("best_episode", draw(best))
        storage.put_text("policy", f"Weights: `{self.weights.round(2)}`")
        rollouts = storage.stream("rollouts", sinks=["jsonl"])
        rollouts.log({"states": best.states, "actions": best.actions})

    async def save(self, path: Path) -> None:
        mark = await self.storage.checkpoint()  # First: a mark must never describe missing rows.
        saved = {"updates": self.storage.iter, "weights": self.weights.tolist(), "mark": mark}
        await asyncio.to_thread(write_atomically, path, json.dumps(saved))


def write_atomically(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one, so weights and mark always belong together."""
    temporary = path.with_suffix(".tmp")
    with temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


async def train(options: argparse.Namespace, checkpoint: Path, saved: dict[str, Any]) -> None:
    config = Config()
    async with EventStorage(
        options.directory,
        config=config,
        resume=saved["mark"],  # Rows logged after it are moved aside, in every stream.
        console=["actor/return/mean", "actor/env_steps/total"],
        total_steps=options.updates,
        monitor=True,
        trace=True,
    ) as storage:
        trainer = Trainer(storage, config, np.array(saved["weights"]))
        async with asyncio.TaskGroup() as tasks:
            actors = [
                tasks.create_task(trainer.act(options.log_every_step)) for _ in range(config.actors)
            ]
            while storage.iter < options.updates:
                await trainer.update()
                if storage.iter % options.checkpoint_every == 0 or storage.iter == options.updates:
                    await trainer.save(checkpoint)
            for actor in actors:
                actor.cancel()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", type=Path, default=Path("runs/cartpole"))
    parser.add_argument("--updates", type=positive, default=80, help="train up to this update")
    parser.add_argument("--checkpoint-every", type=positive, default=10, metavar="UPDATES")
    parser.add_argument("--log-every-step", action="store_true", help='to a stream "steps"')
    options = parser.parse_args()

    checkpoint = options.directory / "checkpoint.json"
    # With no checkpoint, rewind to step 0: a run killed before its first one has left rows.
    saved: dict[str, Any] = {"updates": 0, "weights": [0.0] * 4, "mark": 0}
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
    if saved["updates"] >= options.updates:
        print(f"This run has finished its {saved['updates']} updates, and is left as it is.")
        print("Pass a higher --updates to train on, or another directory to start afresh.")
    else:
        if saved["updates"]:
            print(f"Resuming at update {saved['updates']}.", flush=True)
        asyncio.run(train(options, checkpoint, saved))

    print(f"\nThe files are in {options.directory}. To look at them:")
    print(f"  steptally plot {shlex.quote(str(options.directory / 'episodes'))} -k return")
    print(f"  steptally export {shlex.quote(str(options.directory))} --to trace -o trace.json")
    print(f"  tensorboard --logdir {shlex.quote(str(options.directory))}")


if __name__ == "__main__":
    main()
