"""A Ray cluster on the loopback interface, which contacts nothing else.

Run as a program, it is that cluster until its standard input closes.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.pool_jobs import wait_until

# For clients too.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # `ray start` reports even that it won't report
    # Its name aside, this holds on Linux too. Ray else finds its address by a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

# Every Python process of the cluster loads this, and so behaves as if on another disk.
_SITECUSTOMIZE = """
import os, sys

def hide(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int | None):
        path = os.path.realpath(os.fsdecode(arguments[0]))
        if (path + "/").startswith({hidden!r}):
            raise PermissionError(13, "That is on the client's disk", path)

sys.addaudithook(hide)

if MODELS := {gpus!r}:
    from trt_fuse.builder.parallel import ray_node

    def visible_models():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return MODELS if visible is None else [MODELS[int(n)] for n in visible.split(",") if n]

    ray_node.require_driver, ray_node.visible_gpu_models = lambda: None, visible_models
"""


@dataclass(frozen=True)
class Cluster:
    address: str
    scratch: Path  # its TMPDIR
    environment: dict[str, str]

    @contextlib.contextmanager
    def client_server(self):
        """Yields a ray:// address, which is how a machine outside a cluster reaches it."""
        with socket.create_server(("127.0.0.1", 0)) as spare:
            host, port = spare.getsockname()
        # The other mode looks for free ports on every interface.
        words = [f"--address={self.address}", f"--host={host}", f"--port={port}", "--mode=legacy"]
        command = [sys.executable, "-m", "ray.util.client.server", *words]

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex((host, port)) == 0

        with subprocess.Popen(command, cwd=self.scratch, env=self.environment) as server:
            try:
                wait_until(is_listening)
                yield f"ray://{host}:{port}"
            finally:
                server.kill()


@contextlib.contextmanager
def local_cluster(hidden, gpus=()):
    """Its processes can open nothing under the folder `hidden`. Its GPUs are only names."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as name:  # a socket's path is short
        home = Path(name)
        (home / "tmp").mkdir()
        customization = _SITECUSTOMIZE.format(hidden=f"{hidden.resolve()}/", gpus=list(gpus))
        (home / "sitecustomize.py").write_text(customization)
        # Without this file, Ray asks three clouds' metadata servers, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | SETTINGS
        environment |= {
            "HOME": name,
            "TMPDIR": str(home / "tmp"),
            "XDG_CACHE_HOME": str(home / "cache"),
            "PYTHONPATH": os.pathsep.join([name, str(Path(__file__).parents[1])]),
        }
        with subprocess.Popen(
            [sys.executable, "-m", __name__, str(len(gpus))],
            cwd=home,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head:
            address = head.stdout.readline().strip()
            assert address.startswith(("127.0.0.1:", "[::1]:")), address
            yield Cluster(address, home / "tmp", environment)


def _serve(gpus):
    import ray

    context = ray.init(
        "local",
        num_cpus=2,
        num_gpus=gpus,
        # A TPU, once detected, is looked up on Google's metadata server.
        resources={"TPU": 0, "accelerator_type:Imagined": min(gpus, 1)},
        include_dashboard=False,
        object_store_memory=256 << 20,
        log_to_driver=False,
        _temp_dir=str(Path.cwd() / "r"),
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
