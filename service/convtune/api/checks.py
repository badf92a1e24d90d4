"""What a front end can refuse without asking a worker."""

from convkernels.algorithms.contract import Rewrite
from convkernels.algorithms.registry import FAMILIES
from convkernels.errors import InvalidProblem, TooLarge
from convkernels.form import Form
from convkernels.measure.memory import needed_bytes
from convkernels.problem import Problem
from convkernels.target import Target
from convkernels.variant import Variant


def check_fits(problem: Problem, form: Form, target: Target) -> None:
    if (needed := needed_bytes(form)) > target.memory_bytes:
        cause = f"{problem.key} {TooLarge(needed, target.memory_bytes)} on {target.id}"
        raise InvalidProblem("input", cause)


def check_variant(variant: Variant) -> None:
    """Refuse what no problem could run: a misspelt ban would otherwise bar nothing, silently."""
    for link in variant.chain:
        if (family := FAMILIES.get(link.name)) is None:
            raise InvalidProblem("algorithm", f"{link.name} is not one of {', '.join(FAMILIES)}")
        if not family.takes(link.parameters) or isinstance(family, Rewrite) != bool(link.inner):
            cause = f"{link} is not a whole variant of {link.name}: /results lists them"
            raise InvalidProblem("algorithm", cause)
