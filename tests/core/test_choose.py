import pytest

from convkernels.choose import Ban, Constraints, choose
from convkernels.errors import Refusal
from convkernels.result import Description, Result
from convkernels.variant import Variant

VERSIONS = {"cudnn": "9", "ours": "a"}


def result(text, time_us, workspace_bytes=0, attributes=(), status="ok", error=1e-3, **more):
    requires = {"cudnn": "9"} if "cudnn" in text else {"ours": "a"}
    fields = {"requires": requires, "attributes": frozenset(attributes), "status": status, **more}
    return Result(
        algorithm=Variant.parse(text),
        time_us=time_us,
        workspace_bytes=workspace_bytes,
        error=error,
        **fields,
    )


RESULTS = [
    result("broken", None, status="wrong"),
    result("wrap(cudnn[engine=1])", 10, 4096, error=1e-2),
    result("cudnn[engine=2]", 20, 1024, ["reproducible", "usable_depend_on_shape"]),
    result("tiled", 30, 512, ["reproducible"]),
    result("direct", 90, 0, ["reproducible", "naive"]),
]


def answer(results=RESULTS, *, versions=VERSIONS, options=None, **wanted):
    choice = choose(results, Constraints(versions, **wanted), **options or {})
    return str(choice.candidate.algorithm), choice.source


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, "wrap(cudnn[engine=1])"),
        ({"workspace_limit": 4095}, "cudnn[engine=2]"),
        ({"workspace_limit": 0}, "direct"),
        ({"require": {"reproducible"}}, "cudnn[engine=2]"),
        ({"max_error": 5e-3, "exclude": {"usable_depend_on_shape"}}, "tiled"),
        ({"versions": {"cudnn": "8", "ours": "a"}}, "tiled"),
        ({"options": {"bans": [Ban("cudnn")]}}, "tiled"),
        ({"options": {"bans": [Ban("cudnn", Variant.of("cudnn", engine=1))]}}, "cudnn[engine=2]"),
        ({"options": {"bans": [Ban("cudnn", versions={"cudnn": "8"})]}}, "wrap(cudnn[engine=1])"),
    ],
)
def test_the_fastest_that_meets_the_constraints(wanted, expected):
    assert answer(**wanted) == (expected, "measured")


@pytest.mark.parametrize(
    ("wanted", "code", "minimum"),
    [
        ({"exclude": {"naive"}, "workspace_limit": 511}, "workspace_too_small", 512),
        ({"require": {"spreads_nonfinite"}, "workspace_limit": 0}, "attribute_mismatch", None),
        ({"max_error": 1e-9}, "no_algorithm", None),
        ({"versions": {}}, "no_algorithm", None),
        (
            {"options": {"pin": Variant.of("tiled")}, "workspace_limit": 0},
            "workspace_too_small",
            512,
        ),
        ({"options": {"pin": Variant.of("broken")}}, "no_algorithm", None),
        ({"options": {"pin": Variant.of("tiled"), "bans": [Ban("tiled")]}}, "no_algorithm", None),
    ],
)
def test_refusals(wanted, code, minimum):
    with pytest.raises(Refusal) as raised:
        answer(**wanted)
    assert (raised.value.code, raised.value.minimum_workspace_bytes) == (code, minimum)


def test_a_pin_comes_first():
    assert answer(options={"pin": Variant.of("direct")}) == ("direct", "pinned")


def test_a_guess_is_made_only_without_measurements_and_is_never_known_to_be_wrong():
    guessed = [Description(algorithm=Variant.of(name)) for name in ("broken", "plausible")]
    options = {"guesses": lambda: guessed}
    assert answer(RESULTS[:1], options=options) == ("plausible", "heuristic")
    assert answer(options=options)[1] == "measured"


def test_a_tie_goes_to_the_incumbent_and_then_to_less_workspace():
    old = result("old", 100, 64)
    assert answer([old, result("new", 99, generation=1)])[0] == "old"
    assert answer([old, result("new", 95, generation=1)])[0] == "new"
    assert answer([old, result("peer", 100, 8)])[0] == "peer"
