"""The ServerApp as pyproject.toml declares it, for a SuperLink that somebody else runs and shields.

The run's configuration names the `server` file. Only the keys that its folder lists are heard.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from dpvger.base.machine import keep_threads_from_fighting

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    keep_threads_from_fighting()
    from server.service.config import load_config
    from server.service.server_process import holding

    with holding(load_config(Path(str(context.run_config["server"])))) as host:
        host.run(grid, lambda keys: None)
