"""`alog` and `observe` with real devices. JAX computes asynchronously on the CPU too."""

import asyncio

import jax
import jax.numpy as jnp
import pytest
import torch

from steptally import EventStorage

from support import logged


@jax.jit
def slow_one(matrix):
    return jax.lax.fori_loop(0, 150, lambda _, m: jnp.tanh(m @ m) * 0 + m, matrix)[0, 0]


async def turns_of_the_loop_until(is_computed, logging):
    """If `alog` blocked the loop, the value would be there before the first turn."""
    task, turns = asyncio.create_task(logging), 0
    while not is_computed():
        await asyncio.sleep(0.001)
        turns += 1
    await task
    return turns


async def test_the_loop_turns_while_jax_computes(run):
    matrix = jnp.ones((512, 512))
    others = {"array": jnp.arange(2, dtype=jnp.bfloat16), "nested": {"n": jnp.int32(3)}}
    slow_one(matrix).block_until_ready()
    async with EventStorage(run) as storage:
        loss = slow_one(matrix)
        logging = storage.alog({"loss": loss, **others})
        assert await turns_of_the_loop_until(loss.is_ready, logging) > 5
    assert logged(run) == [{"iter": 0, "loss": 1, "array": [0, 1], "nested": {"n": 3}}]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
async def test_the_loop_turns_while_cuda_computes(run):
    async with EventStorage(run) as storage:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            loss = torch.zeros((), device="cuda")
            await storage.alog({"loss": loss})
            torch.cuda._sleep(10**9)
            logging = storage.alog({"loss": loss.add_(1)})
            loss.zero_()
        assert await turns_of_the_loop_until(stream.query, logging) > 5
    assert [row["loss"] for row in logged(run)] == [0, 1]


async def test_a_tensor_is_taken_before_it_changes_in_place(run):
    async with EventStorage(run) as storage:
        total = torch.ones(2, requires_grad=True) * 2
        logging = storage.alog({"total": total, "waits": jnp.float32(1)})
        total.detach().zero_()
        await logging
        with pytest.raises(TypeError, match="culprit"):
            await storage.alog({"culprit": torch.empty(2, device="meta")})
    assert logged(run) == [{"iter": 0, "total": [2, 2], "waits": 1}]


@pytest.mark.parametrize(
    "make",
    [
        lambda values: torch.tensor(values, requires_grad=True),
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: jnp.array(values, jnp.bfloat16),
    ],
)
def test_tensors_are_observed_with_their_masks(make):
    rewards = make([1.0, float("nan"), 3.0])
    with EventStorage(None) as storage:
        storage.observe("r", rewards, rewards > 0, std=True)
        storage.observe("r", [rewards[0], rewards[2]], std=True)
        storage.observe("r", rewards[0], rewards[2] > 5, std=True)
        storage.step()
        assert list(storage.get_last().values())[2:] == [2, 1, 3, 4, 1]
