"""What the store raises."""

from convkernels.errors import ConvtuneError


class DatabaseDown(ConvtuneError):
    """The database cannot be reached or is too busy. The same call may succeed later."""


class UnusableDatabase(ConvtuneError):
    """The database is not one that this release can open."""


class UnknownDevice(ConvtuneError):
    """A request names no device, or one that no worker has reported. The message lists them."""


class UnknownVersions(ConvtuneError):
    """No worker of a device has ever had the versions asked for."""


class QueueFull(ConvtuneError):
    """A job would take the queue past its limit."""


class InvalidImport(ConvtuneError):
    """An export file cannot be read. The message names the line, and nothing was merged."""
