"""A plugin whose family kills the process that asks for its offers."""

import os

from convkernels.algorithms.naive import Naive
from convkernels.algorithms.registry import register


class CrashesWhenListed(Naive):
    name = "crashes_when_listed"

    def offers(self, form, target):
        os._exit(11)


register(CrashesWhenListed())
