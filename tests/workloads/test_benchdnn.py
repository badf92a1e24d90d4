import re

import pytest

from convkernels.errors import InvalidProblem
from convtune.workloads import files


def read(text, **options):
    return files.read("shapes", text.encode(), **options)


@pytest.mark.parametrize(
    ("descriptor", "key"),
    [
        ("ic3oc8_iw10kw3", "i2x3x10.f8x3x3"),
        ("g2mb5ic4ih9oc6kh3ph1sh2dh1", "i5x4x9x9.f6x2x3x3.s2.d2.p1.g2"),
        ("ic1oc1id6kd3", "i2x1x6x6x6.f1x1x3x3x3"),
        ("ic1oc1_id4kd1_ih5kh2_iw6kw3pw1", "i2x1x4x5x6.f1x1x1x2x3.p0x0x1"),
        ("ic1oc1ih20oh10kh5sh2ph2", "i2x1x20x20.f1x1x5x5.s2.p2"),
        ("ic1oc1ih20oh10kh5sh2", "i2x1x20x20.f1x1x5x5.s2.p1:2"),
        ("ic1oc1iw10ow5kw3pw1", "i2x1x10.f1x1x3.p1:-4"),
        ("ic1oc1iw10ow5kw3", "i2x1x10.f1x1x3.p-1:-2"),
        ("ic1oc1iw8ow4kw1sw2", "i2x1x8.f1x1x1.s2"),
        ("mb4ic12oc7", "i4x12.f7x12.ip"),
        ("ic12ih3oc7", "i2x12x3x3.f7x12x3x3.ip"),
    ],
)
def test_descriptors(descriptor, key):
    assert [problem.key for problem in read(descriptor).problems] == [f"fwd.f32.nchw.{key}"]


def test_names_counts_comments_and_an_open_batch():
    workload = read('# net\nic1oc2n"a #1*3" mb9ic1oc3_nplain # two\n\n', batch=7)
    layers = [(layer.name, layer.count, layer.problems[0].input[0]) for layer in workload.layers]
    assert layers == [("a #1", 3, 7), ("plain", 1, 9)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ic3ih8kh3", "oc: is missing"),
        ("ic3oc3ih8sh2", "kh: is missing"),
        ("ic3oc3ih8kh3sh0", "sh: must be at least 1"),
        ("g2ic3oc4ih8kh3", "g: 2 does not divide 3"),
        ("ic3oc3ih8kh3zz1", "zz: unknown entry"),
        ("ic3oc3id8kd3ih8kh3", "id: give the depth axis alone"),
        ("ic3oc3ih2kh3", "filter: spans 3"),
        ("--dir=BWD_D", "--dir=BWD_D: is a benchdnn option"),
    ],
)
def test_a_bad_descriptor_names_its_line(line, message):
    with pytest.raises(InvalidProblem, match=f"shapes: line 3: {message}"):
        read(f"ic1oc1\n\n{line}\n")


def test_onednns_own_files_give_the_sizes_that_they_state(conformance):
    paths = sorted(conformance.glob("benchdnn/*/shapes_*"))
    assert paths
    for path in paths:
        lines = [line.partition("#")[0].strip() for line in path.read_text().splitlines()]
        for line, problem in zip(filter(None, lines), files.load(path).problems, strict=True):
            assert (problem.kind == "inner_product") == (path.parent.name == "ip"), line
            fronts = [before for before, _ in problem.pads]
            sizes = {"i": problem.input, "o": problem.output, "k": problem.filter, "p": fronts}
            for what, axis, value in re.findall(r"([iokp])([dhw])(\d+)", line.partition("n")[0]):
                assert sizes[what]["dhw".index(axis) - 3] == int(value), line
