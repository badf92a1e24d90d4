"""Kernels to cubins, through CuPy's NVRTC binding and a cache on disk. Needs no GPU.

Kernels include none of CUDA's headers, which would take longer to parse than most take to compile.
"""

import os
import re
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_cache_path

from convkernels.errors import ConvtuneError
from convkernels.program import Constant, Kernel
from convkernels.vocabulary import ITEM_BYTES

INCLUDE = Path(__file__).parents[2] / "include"


class CompileError(ConvtuneError):
    """NVRTC rejected a kernel."""


def translation_unit(kernel: Kernel) -> str:
    """The kernel's constants and its source, with every include expanded."""
    lines = [_declaration(name, value) for name, value in kernel.constants.items()]
    numbers, source = _expanded(kernel.source)
    return "\n".join([numbers, *lines, source])


def cache_path(kernel: Kernel, architecture: int) -> Path:
    folder = os.environ.get("CONVTUNE_CACHE_DIR") or user_cache_path("convtune")
    return Path(folder, "kernels", f"{_digest(kernel, architecture)}.cubin")


@lru_cache(maxsize=4096)
def _digest(kernel: Kernel, architecture: int) -> str:
    from cupy_backends.cuda.libs import nvrtc

    identity = f"{nvrtc.getVersion()} {architecture} {translation_unit(kernel)}"
    return sha256(identity.encode()).hexdigest()[:32]


def compile_kernel(kernel: Kernel, architecture: int) -> Path:
    """The path of the kernel's cubin, compiled now unless it is cached."""
    path = cache_path(kernel, architecture)
    if not path.exists():
        cubin, _ = run_nvrtc(kernel, architecture)
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(cubin)
        Path(partial.name).replace(path)
    return path


def run_nvrtc(kernel: Kernel, architecture: int, *options: str) -> tuple[bytes, str]:
    """The cubin and the log. `--ptxas-options=-v` adds registers and spills to the log."""
    from cupy_backends.cuda.libs import nvrtc

    # Hopper's own instructions exist only under the name sm_90a.
    target = f"sm_{architecture}{'a' if architecture == 90 else ''}"
    program = nvrtc.createProgram(translation_unit(kernel), kernel.source.name, [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={target}", "--std=c++17", *options])
        # CuPy drops the cubin's last byte, a zero, as if it ended a string.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        raise CompileError(f"{kernel.name}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _declaration(name: str, value: Constant) -> str:
    if isinstance(value, str):
        if value not in ITEM_BYTES:
            raise ValueError(f"{value!r} is not a dtype")
        return f"using {name} = {value};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    numbers = value if isinstance(value, tuple) else (value,)
    kind = "int" if all(abs(number) < 2**31 for number in numbers) else "long long"
    listed = ", ".join(f"{number:d}" for number in numbers)
    if isinstance(value, tuple):
        return f"constexpr Tuple<{kind}, {listed}> {name}{{}};"
    return f"constexpr {kind} {name} = {listed};"


@cache
def _expanded(source: Path) -> tuple[str, str]:
    """numbers.cuh, which constants need, and then the source. Each file is included once."""
    seen: set[Path] = set()

    def expand(path: Path) -> str:
        def include(match: re.Match[str]) -> str:
            beside = path.parent / match[1]
            text = expand(beside if beside.exists() else INCLUDE / match[1])
            line = match.string.count("\n", 0, match.start()) + 2
            return f'{text}\n#line {line} "{path.name}"'

        if path.resolve() in seen:
            return ""
        seen.add(path.resolve())
        text = path.read_text(encoding="utf-8")
        return f'#line 1 "{path.name}"\n' + re.sub(r'^#include "(.+)"$', include, text, flags=re.M)

    return expand(INCLUDE / "numbers.cuh"), expand(source)
