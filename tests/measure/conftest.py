import importlib

import pytest

from convkernels.algorithms.registry import FAMILIES, register
from convkernels.algorithms.versions import family_versions


@pytest.fixture
def planted():
    """tests/planted.py, with its families taken out of the registry again."""
    before = dict(FAMILIES)
    yield importlib.import_module("tests.planted")
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.fixture
def install(planted, monkeypatch):
    """Makes some families, beside the general one, the only ones that a device has."""

    def install(device, *families):
        general = FAMILIES["naive" if device.target.kind == "cpu" else "direct"]
        FAMILIES.clear()
        for family in (*families, general):
            register(family)
        versions = {**device.target.versions, **family_versions(device.target.kind)}
        monkeypatch.setattr(
            device, "target", device.target.model_copy(update={"versions": versions})
        )

    return install
