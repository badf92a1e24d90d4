"""The suite's depthwise layers in float16 and float32, against the floor.

It times the untuned guess, after verifying it. Tuning races that guess too, so the tuned time can
only be shorter, and this needs one compile a problem and no service.
"""

from collections import Counter, defaultdict
from functools import partial
from itertools import product
from multiprocessing import get_context
from statistics import median

from convkernels.algorithms.catalog import guesses, lower
from convkernels.devices import open_device
from convkernels.floor import floor_us, layer_family
from convkernels.form import Form
from convkernels.measure.verify import Verifier
from convtune.workloads import Defaults, expand, network, network_names


def depthwise_counts():
    counts = defaultdict(Counter)
    for dtype, layout, name in product(["float16", "float32"], ["nhwc", "nchw"], network_names()):
        defaults = Defaults.parse({"dtype": dtype, "layout": layout})
        for entry in expand(network(name), defaults).entries:
            family = layer_family(entry.problem)
            if family.startswith("depthwise") and (family, layout) != ("depthwise 1D", "nhwc"):
                form = Form.of(entry.problem.replace(bias=False))
                counts[dtype, layout, family][form] += entry.count
    return counts


def first_guess(target, form):
    return next(guesses(form, target))


def main():
    device, counts, programs = open_device("cuda"), depthwise_counts(), {}
    every = [form for forms in counts.values() for form in forms]
    with get_context("spawn").Pool() as pool:  # The cost model takes 70 ms a form.
        guessed = pool.map(partial(first_guess, device.target), every)
    for form, guess in zip(every, guessed, strict=True):
        programs[form] = lower(form, guess.algorithm, device.target), guess.attributes
        device.compile_ahead(programs[form][0].kernels)
    for row, forms in counts.items():
        ours_us = least_us = 0
        for form, count in forms.items():
            program, attributes = programs[form]
            plan, verifier = device.load(program, form.views()), Verifier(device, form)
            verdict = verifier.verify(plan, attributes)
            assert verdict.status == "ok", (form, verdict)
            run = verifier.runner(plan)
            ours_us += count * median(device.time(run).device_us for _ in range(5))
            least_us += count * floor_us(form, device.target)
        print(
            *row, f"{len(forms)} problems: {ours_us / 1e3:.2f} ms, {ours_us / least_us:.2f}x floor"
        )


if __name__ == "__main__":
    main()
