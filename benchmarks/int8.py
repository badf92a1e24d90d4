"""One layer with bias and relu, tuned in int8 in each layout and timed afresh beside float16."""

from statistics import median

from convkernels.choose import Constraints, choose
from convkernels.devices import open_device
from convkernels.form import Form
from convkernels.measure.tuner import Tuner, finish
from convkernels.measure.verify import Verifier
from convkernels.problem import Problem

LAYER = {"input": "64x256x28x28", "filter": "256x256x3x3", "padding": 1}
KINDS = [("float16", "NHWC"), ("int8", "NHWC"), ("int8", "NCHW4"), ("int8", "NCHW")]


def main():
    device = open_device("cuda")
    for dtype, layout in KINDS:
        fields = {"dtype": dtype, "layout": layout, "bias": True, "activation": "relu"}
        form = Form.of(Problem.parse(LAYER | fields))
        results = finish(Tuner(device).tune(form, "fast"))
        winner = choose(results, Constraints(device.target.versions)).candidate.algorithm
        run = Verifier(device, form).runner(device.build(form, winner))
        run()
        time_us = median(device.time(run).device_us for _ in range(15))
        print(
            f"{dtype} {layout}: {time_us:.1f} us, {form.flops / time_us / 1e6:.0f} Top/s, {winner}"
        )


if __name__ == "__main__":
    main()
