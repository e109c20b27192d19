"""How the tests start two processes on this machine."""

import os
import sys

from folders import TESTS

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--standalone",
    "--local-addr=127.0.0.1",
]


LOOPBACK = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]),
}
