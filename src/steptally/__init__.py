"""A metrics logger for async training and RL code."""
