"""Entry points: the Prefect flows, their deployments and the `sgpo` command."""

import os

# Before Prefect or the hub's client is imported, since they read these once.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    # A temporary server stops as soon as the flow ends. If it writes task states one by one, it is still behind, and
    # loses the rest. If it collects them, it writes them as it stops.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1000",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    # A write that the stop interrupts is repeated, but its CancelledError would be printed in the user's terminal.
    "PREFECT_LOGGING_LOGGERS_PREFECT_SERVER_LEVEL": os.environ.get("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}.items():
    os.environ.setdefault(_name, _value)
