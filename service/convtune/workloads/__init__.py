"""Lists of problems: the body of `/tune`, the shipped networks, and the files people keep."""

from convtune.workloads.model import Defaults, Entry, Layer, Workload, expand
from convtune.workloads.shipped import network, network_names

__all__ = ["Defaults", "Entry", "Layer", "Workload", "expand", "network", "network_names"]
