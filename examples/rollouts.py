"""An async rollout loop in the shape of GRPO, with latency percentiles, a stream and a trace.

    python examples/rollouts.py [DIRECTORY]

A sleep stands in for the inference server, and a coin for the model, which gets better at sums.
"""

import asyncio
import random
import shlex
import sys

import numpy as np

from steptally import EventStorage

STEPS, PROMPTS, GROUP, SERVER_SLOTS = 10, 5, 4, 8


async def rollout(storage: EventStorage, server: asyncio.Semaphore, a: int, b: int) -> float:
    async with server, storage.timer("rollout_seconds", quantiles=(0.5, 0.9, 0.99)):
        with storage.timer("generate_seconds"):
            await asyncio.sleep(random.lognormvariate(-4.5, 0.7))
            answer = a + b + (random.random() > 0.3 + 0.06 * storage.iter)
        with storage.timer("grade_seconds"):
            await asyncio.sleep(0.001)
            reward = float(answer == a + b)
    rollouts = storage.stream("rollouts", sinks=["jsonl"])
    rollouts.log({"prompt": f"What is {a} + {b}?", "answer": str(answer), "reward": reward})
    storage.count("rollouts")
    return reward


async def train(directory: str) -> None:
    server = asyncio.Semaphore(SERVER_SLOTS)
    async with EventStorage(directory, resume=0, trace=True) as storage:
        for _ in range(STEPS):
            prompts = [(random.randrange(100), random.randrange(100)) for _ in range(PROMPTS)]
            tasks = [rollout(storage, server, *prompt) for prompt in prompts for _ in range(GROUP)]
            rewards = np.reshape(await asyncio.gather(*tasks), (PROMPTS, GROUP))
            advantages = rewards - rewards.mean(axis=1, keepdims=True)
            storage.observe("reward", rewards, std=True)
            storage.observe("advantage", abs(advantages), advantages != 0)  # Groups that teach.
            # Ends the step. With a loss from JAX or CUDA, the rollouts would go on meanwhile.
            await storage.alog({"loss": np.mean(advantages**2)})


if __name__ == "__main__":
    directory = sys.argv[1] if sys.argv[1:] else "runs/rollouts"
    asyncio.run(train(directory))
    run = shlex.quote(directory)
    print(f"The files are in {directory}. To look at them:")
    print(f"  steptally plot {run} -k reward/mean -k rollout_seconds/p99")
    print(f"  steptally tail {run} --stream rollouts")
    print(f"  steptally export {run} --to trace -o trace.json  # for ui.perfetto.dev")
