"""Settings that keep Flower, Ray and other libraries from calling home. They read them on import."""

import os

NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def forbid_calls_home() -> None:
    """Applies to this process and to every process that it starts."""
    os.environ.update(NO_CALLS_HOME)
