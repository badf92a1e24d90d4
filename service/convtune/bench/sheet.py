"""Sheet: what a benchmark has measured so far, and its JSON file."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from convkernels.errors import InvalidProblem
from convkernels.result import Description
from convkernels.vocabulary import Op
from convtune.json_files import read_json, write_json


class Measurement(BaseModel):
    algorithm: str
    time_us: PositiveFloat
    torch_us: PositiveFloat
    floor_us: PositiveFloat
    guess: str | None = None
    guess_us: PositiveFloat | None = None


class Row(Measurement):
    workload: str
    layer: int
    op: Op
    family: str
    count: PositiveInt
    key: str


class Sheet(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    device: str | None = None
    torch: str | None = None
    settings: dict[str, Any]
    tune_seconds: float = 0
    torch_tune_seconds: float = 0
    rows: list[Row] = []
    failures: dict[str, str] = {}
    """Reasons, by key. A resumed run tries these again."""
    skipped: dict[str, str] = {}
    """Problems that PyTorch has no call for."""
    untimed: dict[str, Description] = {}
    """Winners that wait for their timing, so that a resumed run need not tune them again."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_json(path, cls, "a file of convtune bench")

    @classmethod
    def resume(cls, path: Path | None, settings: dict[str, Any]) -> Self:
        """Raises InvalidProblem if the file holds anything but a run with these settings."""
        if path is None or not path.exists() or not path.stat().st_size:
            return cls(settings=settings)
        sheet = cls.read(path)
        for name, value in settings.items():
            if sheet.settings.get(name) != value:
                cause = f"{path} was measured with {sheet.settings.get(name)}: give another --json"
                raise InvalidProblem(name, cause)
        return sheet

    def write(self, path: Path | None) -> None:
        if path:
            write_json(path, self.model_dump(mode="json", exclude_none=True))
