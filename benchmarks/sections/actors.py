"""The example's own actors, with a row at every environment step and without."""

import asyncio
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np

from benchmarks.checks import Logged
from benchmarks.contenders import Nothing, Steptally
from benchmarks.harness import Bench
from benchmarks.peers import OrjsonBuffered, OrjsonPerRow
from benchmarks.results import Table
from examples.actor_learner import Config, play

ACTORS = Table("The example's actors", higher_is_better=True)
SPEED = "environment steps per second"

_BALANCING_WEIGHTS = np.array([1.0, 3.0, 30.0, 8.0])
_EPISODES_PER_ACTOR = 4  # Enough rows to wake the writer several times meanwhile.
# The two that the target compares take more turns: the machine's own speed drifts by more.
_TURNS = (*(Steptally, Nothing) * 3, OrjsonBuffered, OrjsonPerRow)
_VALUES_PER_ROW = 3


async def run(bench: Bench) -> None:
    envs = [gymnasium.make(Config.environment) for _ in range(Config.actors)]
    episodes = max(1, round(_EPISODES_PER_ACTOR * bench.scale))
    await _play_all(envs, 1, None)
    for kind in bench.interleave(_TURNS):
        async with bench.trial(kind, []) as contender:
            start = perf_counter()
            steps = await _play_all(envs, episodes, None if kind is Nothing else contender)
            elapsed = perf_counter() - start
            contender.logged = Logged(steps, steps * _VALUES_PER_ROW)
        bench.results.add(ACTORS, kind.name, {SPEED: steps / elapsed})


async def _play_all(envs: list[gymnasium.Env], episodes: int, step_log: Any) -> int:
    async def act(index: int) -> int:
        seeds = range(index * episodes, (index + 1) * episodes)
        played = [await play(envs[index], _BALANCING_WEIGHTS, seed, step_log) for seed in seeds]
        return sum(len(episode.actions) for episode in played)

    return sum(await asyncio.gather(*map(act, range(len(envs)))))
