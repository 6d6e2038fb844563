"""Start ranks on this machine. The benchmarks use it too, and have no pytest."""

import os
import socket
import subprocess
import sys

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(num_ranks, module, *arguments):
    launcher = ["torch.distributed.run", f"--nproc-per-node={num_ranks}", "--master-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        f"--master-port={free_port()}",
        "-m",
        module,
        *map(str, arguments),
    ]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=1200)
