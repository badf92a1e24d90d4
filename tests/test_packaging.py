import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from tests.servers import ROOT

SOURCES = [ROOT / "kernels", ROOT / "service"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# These are installed only on a machine with a GPU or by a training job, or come with `onnx`.
OPTIONAL = {"cuda", "cudnn", "cupy", "cupy_backends", "google", "nvmath", "onnx", "torch"}


def normalised(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_modules():
    for path in (path for source in SOURCES for path in source.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_dependencies_are_what_the_source_imports():
    modules = set(imported_modules()) - sys.stdlib_module_names - {"convkernels", "convtune"}
    distributions = packages_distributions()
    imported = {normalised(distributions[module][0]) for module in modules - OPTIONAL}
    assert imported == set(map(normalised, PROJECT["dependencies"]))


def test_the_wheel_holds_every_file_of_both_packages(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {
        path.relative_to(source).as_posix()
        for source in SOURCES
        for path in source.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_front_end_loads_neither_a_gpu_library_nor_pytorch():
    program = "import sys, convtune.api.app, convtune.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "convkernels.algorithms.registry" in loaded
    assert not {"cudnn", "cupy", "nvmath", "torch"} & set(loaded)
