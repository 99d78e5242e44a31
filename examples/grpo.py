"""A small GRPO-like sweep that is worth exploring in the viewer. It takes a few seconds.

    python examples/grpo.py [DIRECTORY]

A coin stands in for the model, which learns to use a calculator. Three things go wrong, for you to
find: the calculator is down for a few steps, one run crashes and is resumed, and one diverges.
"""

import asyncio
import json
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from steptally import EventStorage

STEPS, PROMPTS, GROUP = 60, 4, 4
OUTAGE, CHECKPOINT, CRASH, DIVERGENCE, SLOW_SAVE = range(34, 37), 20, 27, 52, 45
TASKS = {"add": "+", "multiply": "*"}
PROBLEMS = [(task, 17 + 11 * n, 23 + 7 * n) for n in range(6) for task in TASKS]

Message = dict[str, Any]


def converse(task: str, a: int, b: int, uses_tool: bool, is_down: bool, slip: int) -> list[Message]:
    question, truth = f"{a} {TASKS[task]} {b}", a + b if task == "add" else a * b
    messages: list[Message] = [
        {"role": "system", "content": "Solve the problem. You may call the calculator."},
        {"role": "user", "content": f"What is {question}?"},
    ]
    if uses_tool:
        call = {"name": "calculator", "arguments": json.dumps({"expression": question})}
        calls = [{"type": "function", "function": call}]
        result = "Error 503: the calculator is unavailable" if is_down else str(truth)
        messages.append({"role": "assistant", "content": "Let me check.", "tool_calls": calls})
        messages.append({"role": "tool", "content": result})
    answer = f"I work it out in my head, and get {truth + slip}. That is my final answer."
    if uses_tool:
        answer = f"The calculator says {result}, so that is my final answer."
    return [*messages, {"role": "assistant", "content": answer}]


async def rollout(
    storage: EventStorage, random: np.random.Generator, prompt_id: int, skill: float
) -> float:
    task, a, b = PROBLEMS[prompt_id]
    uses_tool, is_down = bool(random.random() < skill), storage.iter in OUTAGE
    slip = int(random.random() > (0.5 if task == "add" else 0.1)) * int(random.integers(1, 20))
    async with storage.timer("time/rollout", quantiles=(0.5, 0.99)):
        with storage.timer("time/generate"):
            await asyncio.sleep(random.lognormal(-6, 0.5))
        with storage.timer("time/tool"):
            await asyncio.sleep(0.002 * uses_tool)
    messages = converse(task, a, b, uses_tool, is_down, slip)
    tokens = re.findall(r"\s?\w+|\S", messages[-1]["content"])
    doubt = np.array([4 if token.strip().isdigit() else 0.4 for token in tokens]) * (1.1 - skill)
    reward = float(not is_down if uses_tool else not slip)
    storage.stream("rollouts", sinks=["jsonl.zst"]).log(
        {
            "prompt_id": prompt_id,
            "task": task,
            "reward": reward,
            "used_tool": uses_tool,
            "messages": messages,
            "tokens": tokens,
            "logprobs": -random.exponential(doubt).astype(np.float32),
        }
    )
    return reward


def save_checkpoint() -> None:
    time.sleep(0.25)  # It blocks the loop, which the viewer's timeline shows.


async def train(directory: Path, lr: float, seed: int, resume: int, crash: int | None) -> None:
    config = {"lr": lr, "seed": seed, "group_size": GROUP, "model": "coin-1"}
    random = np.random.default_rng([seed, resume, round(lr * 1e7)])
    options = {"config": config, "resume": resume, "trace": True, "monitor": True}
    async with EventStorage(directory, **options) as storage:
        for step in range(resume, STEPS):
            if step == crash:
                raise MemoryError("tried to allocate 2.00 GiB")
            skill = 0.97 - 0.9 * np.exp(-step * lr * 2.5e4)
            prompts = random.choice(len(PROBLEMS), PROMPTS, replace=False).tolist()
            tasks = [rollout(storage, random, p, skill) for p in prompts for _ in range(GROUP)]
            rewards = np.reshape(await asyncio.gather(*tasks), (PROMPTS, GROUP))
            storage.observe("reward", rewards, std=True)
            storage.put_histogram("weights", random.normal(skill, 1.2 - skill, 500))
            if step % 10 == 0:
                storage.put_image(
                    "rewards_by_prompt", 0.15 + 0.7 * rewards.repeat(16, 0).repeat(16, 1)
                )
                storage.put("eval/accuracy", 0.3 + 0.65 * skill + random.normal(0, 0.02))
            if step == SLOW_SAVE:
                save_checkpoint()
            has_diverged = lr > 2e-6 and seed == 1 and step >= DIVERGENCE
            loss = np.nan if has_diverged else 1.1 - skill + random.normal(0, 0.03)
            kl = skill**2 * lr * 2e4 * random.lognormal(0, 0.1)
            storage.log({"loss": loss, "policy/kl": kl, "policy/entropy": 1.5 - 1.2 * skill})


def sweep(top: Path) -> None:
    for lr in (1e-6, 3e-6):
        for seed in (0, 1):
            directory, crashes = top / f"lr{lr:g}-seed{seed}", lr < 2e-6 and seed == 0
            with suppress(MemoryError):
                asyncio.run(train(directory, lr, seed, 0, CRASH if crashes else None))
            if crashes:
                asyncio.run(train(directory, lr, seed, CHECKPOINT, None))


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else "runs/grpo"
    sweep(Path(folder))
    print(f"The runs are in {folder}. To explore them:")
    print(f"  steptally view {shlex.quote(folder)}")
