"""The one contract that every algorithm family meets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import ClassVar, Literal, NamedTuple

from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.target import DeviceKind, Target
from convkernels.variant import Attribute, Variant
from convkernels.vocabulary import FLOATS, PLAIN_LAYOUTS, Dtype, Layout

Effort = Literal["fast", "full"]
Inner = Callable[[Form, Views], None]
"""Appends the steps of a rewrite's inner variant, for a form on the given views."""


class Offer(NamedTuple):
    variant: Variant
    promising: bool = True
    """Likely to win. `effort=fast` tries only these, and a guess takes the first that it can."""


class Family(ABC):
    name: ClassVar[str]
    summary: ClassVar[str]
    """One sentence for listings."""
    devices: ClassVar[tuple[DeviceKind, ...]] = ("cpu", "cuda")
    dtypes: ClassVar[tuple[Dtype, ...]] = FLOATS
    layouts: ClassVar[tuple[Layout, ...]] = PLAIN_LAYOUTS
    parameters: ClassVar[Mapping[str, Collection[int]]] = {}
    """Each parameter's legal values. Variants arrive in requests, and are held against this."""
    needs_device: ClassVar[bool] = False
    """Whether offering and lowering ask a library that works only with the device present."""

    def check(self, form: Form, target: Target) -> None:  # noqa: B027
        """Raise Unavailable, with the reason, if no variant of this family takes the form."""

    def takes(self, parameters: Mapping[str, int]) -> bool:
        return parameters.keys() == self.parameters.keys() and all(
            value in self.parameters[name] for name, value in parameters.items()
        )

    def offers(self, form: Form, target: Target) -> Iterable[Offer]:
        """The variants worth racing on a form that passed `check`, likeliest winner first."""
        return [Offer(Variant.of(self.name))]

    def is_slow_to_build(self, form: Form, variant: Variant) -> bool:
        """Whether a library compiles the variant while it is built, which cannot be done ahead."""
        return False

    def refine(self, form: Form, target: Target, leader: Variant) -> Iterable[Variant]:
        """Neighbours of a variant that did well, which the search goes on to try."""
        return []


class Algorithm(Family):
    """A family that computes a form by itself."""

    @abstractmethod
    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        """What the variant promises. Verification can only make this more modest."""

    @abstractmethod
    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        """Append the steps that write every element of the outputs, epilogue included.

        `views` may have other strides and alignment than `form.views()`, and the variant may have
        been offered for another form. Raise Unavailable for whatever the steps would get wrong.
        """


class Rewrite(Family):
    """A family that turns a form into another and runs any variant on that.

    Its offers have no inner variant: the registry pairs them with the inner form's offers.
    """

    @abstractmethod
    def inner_form(self, form: Form, variant: Variant) -> Form:
        """The form that does most of the work."""

    def wraps(self, form: Form, family: Family) -> bool:
        """Whether a family is worth racing inside this one. Rewrites nest only by invitation."""
        return isinstance(family, Algorithm)

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        return inner

    @abstractmethod
    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        """As `Algorithm.lower`. `inner` may be called many times, and on other forms too."""
