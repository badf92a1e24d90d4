"""Settings of the front end and the workers. Each is also a CONVTUNE_* variable."""

from ipaddress import ip_address
from typing import Annotated, Literal, Self

from platformdirs import user_data_path
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from convkernels.errors import InvalidProblem
from convtune.text_values import ByteCount, words

Port = Annotated[int, Field(ge=0, le=65535)]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(words)]


def _default_database() -> str:
    return f"sqlite:///{user_data_path('convtune') / 'convtune.db'}"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CONVTUNE_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    database: str = Field(default_factory=_default_database, repr=False)
    """A `postgresql://` or `sqlite:///` URL, or the path of a SQLite file."""
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)
    ] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON elsewhere."""
    plugins: Names = ()
    """Modules that register more algorithm families when imported."""

    host: str = "127.0.0.1"
    """Any address but loopback needs `token`."""
    port: Port = 8000
    token: SecretStr | None = None
    """Allows everything."""
    read_token: SecretStr | None = None
    """Allows reading."""
    no_worker: bool = False
    """`serve` starts only the front end."""
    cache_bytes: ByteCount = ByteSize(64 * 2**20)
    """The bound on a front end's cached answers."""

    max_body_bytes: ByteCount = ByteSize(32 * 2**20)
    """Of any request but /import and /run with safetensors."""
    max_import_bytes: ByteCount = ByteSize(8 * 2**30)
    max_upload_bytes: ByteCount = ByteSize(512 * 2**20)
    """Of a file given to the dashboard; an ONNX model carries its weights."""
    max_tensor_bytes: ByteCount = ByteSize(4 * 2**30)
    """Of the inputs and outputs of one /run, together."""
    max_problems: PositiveInt = 50_000
    """In one request."""
    max_queued_tasks: PositiveInt = 500_000
    max_run_s: PositiveFloat = 120
    """How long one /run may hold the device."""
    max_runs: PositiveInt = 64
    """Calls of /run that one front end has under way."""
    max_silence_s: PositiveFloat = 60
    """How long a caller may pause in sending a body, or in reading the tensors of a /run."""
    max_wait_s: PositiveFloat = 3600
    """The longest `wait` of /tune."""

    worker_device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is every visible GPU, or the CPU on a machine that has none."""
    workers_per_device: PositiveInt = 1
    """Workers that share a GPU disturb each other's timings."""
    worker_host: str = "127.0.0.1"
    """Where a worker listens for /run. Front ends on other nodes need, say, 0.0.0.0."""
    worker_port: Port = 0
    """The port of a node's first worker; the others count up. 0 takes free ones."""
    worker_address: str | None = None
    """The name under which front ends reach this node, if not `worker_host` or the host name."""
    prefetch: Annotated[int, Field(ge=0, le=32)] = 32
    """How many of the next tasks a worker compiles ahead for."""
    patience_s: PositiveFloat = 60
    """What a candidate may take beyond the time for its arithmetic before it counts as stalled."""
    poll_s: PositiveFloat = 0.1
    """How often an idle worker looks at its queue."""
    heartbeat_s: PositiveFloat = 2
    worker_timeout_s: PositiveFloat = 15
    """A worker that is silent for this long is dead, and its task goes to another."""
    max_worker_losses: PositiveInt = 3
    """A task fails once this many workers have died on it."""
    drain_s: Annotated[float, Field(ge=0)] = 20
    """After SIGTERM, how long a worker goes on with its task before it hands it back."""
    keep_jobs_s: PositiveFloat = 30 * 86400
    """Finished jobs are deleted after this long. Results never are."""

    @model_validator(mode="after")
    def _allows_missed_heartbeats(self) -> Self:
        if self.worker_timeout_s < 3 * self.heartbeat_s:
            raise InvalidProblem("worker_timeout_s", "must be at least three heartbeats")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
