"""When a run says that it has gone wrong, how often, and how the message leaves the machine."""
