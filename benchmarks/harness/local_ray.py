"""A single-node Ray cluster that is bound to the loopback interface. The tests use it too."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from benchmarks.harness.servers import find_free_port

# Makes Ray bind to loopback. Despite its name, the variable applies on every operating system.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def start_local_ray_cluster(cpu_count: int) -> Iterator[dict[str, str]]:
    """Start a Ray head node, and yield the environment variables that a client needs to connect to it."""
    port = find_free_port()
    client_environment = {
        "RAY_ADDRESS": f"127.0.0.1:{port}",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        **LOOPBACK_ENVIRONMENT,
    }
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home_directory:
        # Without this file, Ray queries the cloud providers' metadata services, even with usage statistics disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = [
            str(Path(sys.executable).with_name("ray")),
            "start",
            "--head",
            "--block",
            f"--port={port}",
            f"--num-cpus={cpu_count}",
            f"--temp-dir={home_directory}",
            "--include-dashboard=false",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
            "--object-store-memory=500000000",
        ]
        head_overrides = {"HOME": home_directory, "HF_HOME": HF_HOME, "PYTHONUNBUFFERED": "1"}
        environment = os.environ | client_environment | head_overrides
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head_process:
            try:
                if not any("runtime started" in line for line in head_process.stdout or ()):
                    raise RuntimeError(f"`ray start --head --port={port}` exited before the runtime started")
                yield client_environment
            finally:
                head_process.terminate()
                head_process.communicate()
