"""A pass-through model on Ray Serve, under a load generator, whose output it prints.

usage: ray_serve_peer.py REPLICAS WRK_COMMAND...
"""

import os
import subprocess
import sys

# Serve's own switch for its quickest settings. It is read on import.
os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

PORT = 8000


class Echo:
    """It does not even parse the body."""

    async def __call__(self, request: Request) -> Response:
        return Response(await request.body(), media_type="application/json")


def main() -> None:
    ray.init(
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=os.getcwd(),
    )
    quiet = {"enable_access_log": False, "log_level": "ERROR"}
    serve.start(http_options={"host": "127.0.0.1", "port": PORT}, logging_config=quiet)
    model = serve.deployment(
        num_replicas=int(sys.argv[1]), max_ongoing_requests=1000, logging_config=quiet
    )(Echo)
    serve.run(model.bind())
    load = [*sys.argv[2:], f"http://127.0.0.1:{PORT}/"]
    subprocess.run([*load, "--duration", "2"], check=True, capture_output=True)
    subprocess.run(load, check=True)
    # An orderly end takes Serve many seconds, and the namespace ends its processes anyway.
    os._exit(0)


if __name__ == "__main__":
    main()
