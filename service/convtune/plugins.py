"""Imports the modules that register more algorithm families."""

from importlib import import_module

from convkernels.errors import ConvtuneError
from convtune.settings import Settings


def load_plugins(settings: Settings) -> None:
    for name in settings.plugins:
        try:
            import_module(name)
        except ImportError as error:
            raise ConvtuneError(f"CONVTUNE_PLUGINS: cannot import {name}: {error}") from None
