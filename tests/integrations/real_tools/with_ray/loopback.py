"""Ray on this machine alone. By default it asks cloud metadata addresses where it is running.

As a program, in a new network namespace: bring loopback up, then run Python with the arguments.
"""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def environment(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray skips its probe if this exists.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RAY_"))}
    return {k: v for k, v in inherited.items() if not k.lower().endswith("_proxy")} | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def require_isolation():
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "Ray is only started through test_ray.py, which isolates it"
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()


@contextmanager
def ray_cluster(*nodes):
    """Start a node for each dict of options, the first as the head, and connect to it."""
    require_isolation()
    import ray
    from ray.cluster_utils import Cluster

    # Not pytest's folder: the path of a socket in it would be too long.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        os.environ["RAY_TMPDIR"], temporary = root, os.path.join(root, "ray")
        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, temp_dir=temporary, **nodes[0])
            for node in nodes[1:]:
                cluster.add_node(**node)
            ray.init(address=cluster.address, _temp_dir=temporary)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
