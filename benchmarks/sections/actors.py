"""The example's own actors, with a row at every environment step and without.

Both sides play the same short episodes from the same seeds, so only the logging differs.
"""

import asyncio
from functools import partial
from time import perf_counter

import gymnasium
import numpy as np

from benchmarks.checks import Logged
from benchmarks.contenders import Steptally
from benchmarks.harness import Bench
from benchmarks.pairs import take_turns
from benchmarks.processes import ChildrenCpu
from benchmarks.results import Table
from examples.actor_learner import Config, play
from steptally import EventStorage

ACTORS = Table("The example's actors, environment steps a second: share of no logging's", True)
SPEED, ONE_CORE = "on their own core", "charged the writer's CPU"

_BALANCING_WEIGHTS = np.array([1.0, 3.0, 30.0, 8.0])
_EPISODE_STEPS = 100  # A slice of about 20 ms, of which the resets are a small part.
_PAIRS = 50  # In each round.
_VALUES_PER_ROW = 3


async def run(bench: Bench) -> None:
    make = partial(gymnasium.make, Config.environment, max_episode_steps=_EPISODE_STEPS)
    envs = [make() for _ in range(Config.actors)]
    for _ in range(bench.rounds):
        async with bench.trial(Steptally) as contender:
            await _round(bench, envs, contender)


async def _round(bench: Bench, envs: list[gymnasium.Env], contender: Steptally) -> None:
    async def speeds(storage: EventStorage | None) -> tuple[float, float]:
        start = perf_counter()
        games = [play(env, _BALANCING_WEIGHTS, seed, storage) for seed, env in enumerate(envs)]
        steps = sum(len(episode.actions) for episode in await asyncio.gather(*games))
        elapsed_s = perf_counter() - start
        if storage is not None:
            rows = contender.logged.rows + steps
            contender.logged = Logged(rows, rows * _VALUES_PER_ROW)
            await contender.flush()
        return steps / elapsed_s, steps / (elapsed_s + children.lap())

    children = ChildrenCpu()
    sides = partial(speeds, contender.storage), partial(speeds, None)
    for logging, silent in await take_turns(*sides, bench.scaled(_PAIRS)):
        for row, pair in zip((SPEED, ONE_CORE), zip(logging, silent, strict=True), strict=True):
            bench.results.add_pairs(ACTORS, row, [pair])
