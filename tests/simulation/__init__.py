"""The real writer on a simulated disk and clock, with faults that follow from a seed.

At any system call it may inject a short or failed write, a full disk, the death of the writer or of
both processes, a move, a deletion, a replacement, or a power loss. A file is cut only between two
of the writer's jobs. `judge.py` checks the files after each flush, close and open.

The pool and the link's threads are not simulated; the tests that kill real processes cover them.
To show that the simulation can fail, `faults/test_simulation.py` plants bugs in the writer, such as
a missing fsync, and requires that each is caught.
"""
