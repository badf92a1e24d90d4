"""The version of one of our families: a hash of the sources that decide what it runs."""

import inspect
from functools import cache
from hashlib import sha256
from pathlib import Path

from convkernels.algorithms.registry import FAMILIES
from convkernels.target import DeviceKind

_PACKAGE = Path(__file__).parent.parent
_SHARED = ("include", "steps", "devices/cuda/launch.py", "devices/cuda/compiler.py")


def family_versions(kind: DeviceKind) -> dict[str, str]:
    """Families that wrap a library are left to the device, which reports the library's version."""
    return {
        name: _version(Path(inspect.getfile(type(family))))
        for name, family in FAMILIES.items()
        if kind in family.devices and not family.needs_device
    }


@cache
def _version(module: Path) -> str:
    """A family in a folder under algorithms/ may use any of that folder's files."""
    in_own_folder = module.parent.parent == _PACKAGE / "algorithms"
    own = [module.parent] if in_own_folder else sorted(module.parent.glob(f"{module.stem}.*"))
    digest = sha256()
    for place in (*own, *(_PACKAGE / name for name in _SHARED)):
        for path in sorted(place.iterdir()) if place.is_dir() else [place]:
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]
