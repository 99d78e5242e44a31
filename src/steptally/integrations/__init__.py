"""Adapters for training tools, one module a tool. Importing this package imports none of them."""

__all__: list[str] = []
