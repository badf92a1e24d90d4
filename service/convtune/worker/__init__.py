"""Workers. A supervisor starts a process for each device, which holds that device in a child."""

from convtune.logs import set_up_logs
from convtune.settings import Settings


def work(settings: Settings) -> None:
    """Blocks until SIGTERM or SIGINT. Raises ConvtuneError if it cannot start."""
    from convtune.worker.supervisor import Supervisor

    set_up_logs(settings)
    with Supervisor(settings) as supervisor:
        supervisor.stopping.wait()
