"""A run's copy in a bucket: its upload, its restore, and reading it there. All of it blocks.

A mirror is a numbered series of commits, each a whole snapshot of one writer's files. Nothing in a
bucket is ever overwritten: a commit is a create-only put, which is also what fences an old writer.
"""
