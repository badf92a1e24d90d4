"""A plugin that lets a test watch and steer tunings, through files in CONVTUNE_SCRIPT.

It leaves a worker two families, `naive` and `scripted`. By a problem's batch size N:

    tuned        gets a line "N <the worker's pid>" when a tuning starts
    hold-N       a tuning waits while this file exists
    poison-N     a tuning kills its worker
    endless-N    a tuning has thousands of slow candidates
    crash-N      running `scripted` aborts its process
    stall-N      running `scripted` does not end

With CONVTUNE_UPGRADED set it adds a third family, and so has other versions.
"""

import multiprocessing
import os
import signal
import time
from pathlib import Path

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.registry import FAMILIES, register
from convkernels.variant import Variant

FOLDER = Path(os.environ["CONVTUNE_SCRIPT"])
NAIVE = FAMILIES["naive"]


def says(word, form):
    return (FOLDER / f"{word}-{form.batch}").exists()


class Honest(Algorithm):
    summary = "The naive algorithm under another name."

    def attributes(self, form, variant):
        return NAIVE.attributes(form, variant) - {"naive"}

    def lower(self, program, form, views, variant):
        NAIVE.lower(program, form, views, Variant.of("naive"))


class Scripted(Honest):
    name = "scripted"
    parameters = {"n": range(5000)}  # noqa: RUF012

    def offers(self, form, target):
        if multiprocessing.parent_process():  # A front end also lists offers, for its guesses.
            with (FOLDER / "tuned").open("a") as log:
                log.write(f"{form.batch} {os.getppid()}\n")
            if says("poison", form):
                os.kill(os.getppid(), signal.SIGKILL)
            while says("hold", form) or says("poison", form):
                time.sleep(0.01)
        count = len(self.parameters["n"]) if says("endless", form) else 1
        return [Offer(Variant.of(self.name, n=n)) for n in range(count)]

    def lower(self, program, form, views, variant):
        def obey():
            if says("crash", form):
                os._exit(7)
            time.sleep(1000 if says("stall", form) else 0.1 if says("endless", form) else 0)

        program.numpy(obey)
        super().lower(program, form, views, variant)


class Upgraded(Honest):
    name = "upgraded"


FAMILIES.clear()
for family in (Scripted(), NAIVE, *([Upgraded()] if "CONVTUNE_UPGRADED" in os.environ else [])):
    register(family)
