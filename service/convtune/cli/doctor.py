"""`convtune doctor`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import typer

from convtune.cli.options import Database, Json
from convtune.cli.processes import settings_with
from convtune.terminal import counted, print_json, print_table

_OLDEST_CUDA = 12


class Check(NamedTuple):
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str | None = None


def doctor(database: Database = None, json: Json = False) -> None:
    """Check the driver, CuPy, NVRTC, cuDNN and the database, and name the fix.

    It changes nothing. A machine without a GPU passes, since it can serve on the CPU.

    Examples:
      convtune doctor
      convtune doctor --database postgresql://convtune@db/convtune
    """
    from convtune.store import inspect_database

    settings = settings_with(database=database)
    checks = [*_gpu_checks(), _check("database", lambda: inspect_database(settings))]
    healthy = all(check.status != "failed" for check in checks)
    if json:
        print_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    else:
        print_table(("check", "status", "detail", "fix"), checks)
    if not healthy:
        raise typer.Exit(1)


def _check(name: str, probe: Callable[[], str], fix: str | None = None) -> Check:
    """Our own errors name their fix. Libraries that fail to load raise anything."""
    from convkernels.errors import ConvtuneError

    try:
        return Check(name, "ok", probe())
    except ConvtuneError as error:
        return Check(name, "failed", str(error))
    except Exception as error:
        first_line = next(filter(str.isprintable, str(error).strip("=\n ").splitlines()), "")
        return Check(name, "failed", f"{type(error).__name__}: {first_line:.200}", fix)


def _gpu_checks() -> Iterator[Check]:
    from convkernels.devices import gpu_count

    libraries = {"CuPy": _cupy, "NVRTC": _nvrtc, "cuDNN": _cudnn}
    driver = _check("driver", _driver, "install the NVIDIA driver, 525 or later")
    yield driver
    if driver.status == "failed" or not gpu_count():
        yield from (Check(name, "skipped", "needs a GPU") for name in libraries)
        return
    extra = "cuda12" if _cuda_version()[0] == _OLDEST_CUDA else "cuda13"
    fix = f"in convtune's folder: pip install '.[{extra}]', and uninstall any other CuPy"
    checks = [_check(name, probe, fix) for name, probe in libraries.items()]
    yield from checks
    if all(check.status == "ok" for check in checks):
        for index in range(gpu_count()):
            yield _check(f"GPU {index}", partial(_gpu, index), fix)


def _cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    import ctypes

    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> str:
    from convkernels.devices import gpu_count

    if not gpu_count():
        return "no GPU is visible, so workers run on the CPU"
    major, minor = _cuda_version()
    if major < _OLDEST_CUDA:
        raise RuntimeError(f"the driver supports only CUDA {major}.{minor}")
    return f"{counted(gpu_count(), 'GPU')}, CUDA {major}.{minor}"


def _cupy() -> str:
    import cupy

    cupy.cuda.runtime.getDeviceCount()  # Fails if this build's CUDA is newer than the driver's.
    return f"{cupy.__version__}, for CUDA {cupy.cuda.runtime.runtimeGetVersion() // 1000}"


def _nvrtc() -> str:
    from cupy_backends.cuda.libs import nvrtc

    return ".".join(map(str, nvrtc.getVersion()))


def _cudnn() -> str:
    from convkernels.algorithms.cudnn.library import versions

    return "{cudnn}, frontend {cudnn_frontend}".format_map(versions())


def _gpu(index: int) -> str:
    from convkernels.devices import open_device

    device = open_device("cuda", index)
    device.time(lambda: None)  # Compiles and launches the stopwatch's kernels.
    return f"{device.target.id}, copies at {device.target.bandwidth_gbps:,.0f} GB/s"
