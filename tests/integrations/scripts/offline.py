"""Importing this first keeps trackers offline, with no telemetry and no look for updates."""

import os
import sys

HERE = os.getcwd()
os.environ.update(
    HOME=HERE,
    DO_NOT_TRACK="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    CLEARML_OFFLINE_MODE="1",
    CLEARML_AGENT_HOST_IP="127.0.0.1",
    CLEARML_API_HOST="http://127.0.0.1:9",
    CLEARML_CACHE_DIR=f"{HERE}/clearml",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    MLFLOW_TRACKING_URI=f"file://{HERE}/mlruns",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_START_ONLINE="false",
    SWANLAB_MODE="disabled",
)


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        os.write(2, f"stopped before it reached {host}\n".encode())
        os._exit(3)


sys.addaudithook(refuse_the_network)
