"""The event files of TensorBoard and MindSpore."""
