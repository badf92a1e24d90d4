"""`convtune serve`: the front end, and beside it a worker for each device of this machine."""

import logging
from types import FrameType

import uvicorn

from convtune.listening import listen, url_of
from convtune.logs import set_up_logs
from convtune.plugins import load_plugins
from convtune.settings import Settings
from convtune.worker.supervisor import Supervisor

_log = logging.getLogger(__name__)
_LAST_REQUESTS_S = 5


class _Server(uvicorn.Server):
    """uvicorn keeps a signal until its last request ends, but Ctrl-C stops the workers at once."""

    def __init__(self, config: uvicorn.Config, supervisor: Supervisor) -> None:
        super().__init__(config)
        self._supervisor = supervisor

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._supervisor.stopping.set()
        super().handle_exit(sig, frame)


def serve(settings: Settings) -> None:
    """Blocks until SIGTERM or SIGINT. Raises ConvtuneError if it cannot start."""
    # Imported here, because each spawned worker imports this module's caller again.
    from convtune.api import create_app

    set_up_logs(settings)
    load_plugins(settings)
    app = create_app(settings)
    with (
        listen(settings.host, settings.port) as listener,
        Supervisor(settings, idle=settings.no_worker) as supervisor,
    ):
        if supervisor.stopping.is_set():
            return
        _log.info("listening", extra={"url": url_of(listener, settings.host)})
        config = uvicorn.Config(
            app,
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LAST_REQUESTS_S,
        )
        _Server(config, supervisor).run([listener])
