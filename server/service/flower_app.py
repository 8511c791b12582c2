"""The ServerApp as pyproject.toml declares it, for a SuperLink that somebody else runs and shields.

The run's configuration names the `server` file. Only the keys that its folder lists are heard.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    from server.service.config import load_config
    from server.service.server_process import holding

    with holding(load_config(Path(str(context.run_config["server"])))) as host:
        host.run(grid, lambda keys: None)
