"""Seeded random rows, the odd ones too, and a stream that keeps its records in memory."""

import collections
import enum
import math
import struct

import numpy as np

from steptally.core import blocks
from steptally.core.consumer import Consumer
from steptally.core.memory import SharedMemory


class Half(float):
    pass


class Name(str):
    pass


class Level(enum.IntEnum):
    HIGH = 3


FLOATS = [0.0, -0.0, 1e16, 1e-7, 1e-5, 0.1, 5e-324, 3.5e38, 1e300, math.nan, math.inf, -math.inf]
INTEGERS = [0, -1, -32, -33, 127, 128, 2**16, 2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63)]
INTEGERS += [2**63, 2**64 - 1, 2**60 + 2**36 + 1]
TEXTS = ["", "plain", 'a "quote"', "back\\slash", "\0\1\b\t\n\f\r\x1f\x7f", "é\u2028😀", "a,b;c"]
TEXTS += ["=1+1", "'=1", "\u00a0-1", "\tx", "null", "x" * 31, "x" * 32, "y" * 300, "z" * 70_000]
NUMPY = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", "q"]
KEYS = ["a", "b", "loss", "a/b", 'q"uote', "new\nline", "é", "=key", "_own", "time", "k" * 40]
ODD = [Half(0.5), Name("name"), Level.HIGH, collections.OrderedDict(b=1.5), np.arange(3), (), {}]
BAD_VALUES = [object(), b"bytes", 2**64, -(2**63) - 1, "\ud800", {1: 2}, {"": 1}, [1j]]
BAD_KEYS = ["", "iter", "_time", "_root_iter", "_nonfinite", "_extra", "k" * 1025, 7, "\ud800"]


def value(chance, depth=0):
    if chance.random() < 0.06:
        return array(chance)
    kind = chance.randrange(12 if depth < 3 else 9)
    if kind < 2:
        return chance.random() * 10 ** chance.randint(-9, 20)
    if kind == 2:
        return struct.unpack("d", chance.randbytes(8))[0]
    if kind == 3:
        dtype = np.dtype(chance.choice(NUMPY))
        raw = (
            bytes([chance.randrange(2)]) if dtype.kind == "b" else chance.randbytes(dtype.itemsize)
        )
        number = np.frombuffer(raw, dtype)[0]
        return dtype.type("nan") if number != number else number  # A NaN's payload may differ.
    if kind < 9:
        return chance.choice([FLOATS, INTEGERS, TEXTS, [None, True, False], ODD][kind - 4])
    if kind == 9:
        return chance.choice([list, tuple])(value(chance, depth + 1) for _ in range(size(chance)))
    return {key(chance, ["iter"]): value(chance, depth + 1) for _ in range(size(chance))}


def array(chance):
    """Return an array of any type, shape and strides, or its list."""
    shape = chance.choice([(), (0,), (1,), (5,), (5,), (70,), (2, 3), (3, 1, 2), (2, 0)])
    dtype = np.dtype(chance.choice([*NUMPY, "f4", "f4"]))
    raw = chance.randbytes(math.prod(shape) * dtype.itemsize)
    numbers = np.frombuffer(raw, dtype).reshape(shape).copy()
    if dtype.kind == "f":
        numbers[~np.isfinite(numbers)] = math.nan  # A NaN's payload may differ.
        if numbers.size and chance.random() < 0.3:
            numbers.flat[chance.randrange(numbers.size)] = chance.choice(FLOATS[-3:] + FLOATS[:2])
    swapped, listed = numbers.astype(dtype.newbyteorder()), numbers.ravel().tolist()
    odd = [swapped, [*listed, chance.choice([None, 1, 1.0, True, 2**63])]]
    return chance.choice([numbers, numbers, numbers.T, np.flip(numbers), numbers.tolist(), *odd])


def size(chance):
    return chance.choice([0, 1, 1, 2, 2, 3, 3, 4, 17])


def key(chance, more=()):
    roll = chance.random()
    if roll < 0.05:
        return f"never-again-{chance.getrandbits(64)}"
    return Name("sub") if roll < 0.06 else chance.choice([*KEYS, *more])


def row(chance):
    """Half of them are numbers only, which is what the C must not leave to Python."""
    make = value if chance.random() < 0.5 else lambda chance: chance.random()
    return {key(chance): make(chance) for _ in range(size(chance))}


def bad_row(chance):
    bad = chance.choice([{chance.choice(BAD_KEYS): 1.0}, {"culprit": chance.choice(BAD_VALUES)}])
    return row(chance) | bad


def column(chance, length):
    raw = chance.randbytes(16 * length + 1)
    array = np.frombuffer(raw, chance.choice(NUMPY), 2 * length, offset=chance.random() < 0.03)
    if array.dtype.kind in "fb":  # A NaN's payload may differ, and a bool is 0 or 1.
        array = np.where(np.isfinite(array), array, False).astype(array.dtype)
    if chance.random() < 0.9:
        return chance.choice([array[:length], array[::2], array[::-2]])
    array = array[:length]
    odd = [np.ma.masked_less(array, 0), array.tolist(), array[:, None], array[1:], raw[:length]]
    return chance.choice([*odd, array.astype(array.dtype.newbyteorder()), np.float32(1)])


def batch(chance):
    """Return the arguments of a `log_batch`."""
    length = chance.choice([0, 1, 2, 5, 30])
    columns = {key(chance, ["iter"]): column(chance, length) for _ in range(chance.randrange(4))}
    each = np.array([chance.randrange(-5, 400) for _ in range(length)], "i8")
    steps = [7, np.int8(-3), True, -(2**63), each, each[::-1], each[1:], each + 0.0, list(each)]
    return columns, chance.choice([None, chance.choice(steps)])


class Queue:
    """A queue with nobody at its other end."""

    def __init__(self, core, cap=256 << 20):
        self._memory = SharedMemory.create(cap, between_processes=False)
        self.queue = core.Queue(self._memory.queue_area(), cap, cap, blocks.BLOCK_BYTES, None)
        self._consumer = Consumer(self._memory)

    def take(self):
        """Return the records that have come since the last call."""
        data = b""
        while batch := self._consumer.cut(self._consumer.accepted(), 1 << 30):
            data += b"".join(self._consumer.read(batch))
            self._consumer.release(batch)
        return data
