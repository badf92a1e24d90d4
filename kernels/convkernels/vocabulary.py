"""The enumerations that problems are made of, and the spellings that people use for them."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

Kind = Literal["convolution", "inner_product"]
Op = Literal["forward", "backward_data", "backward_filter"]
Mode = Literal["cross_correlation", "convolution"]
Dtype = Literal["float32", "float16", "bfloat16", "int8", "int32"]
Compute = Literal["float32", "tf32", "float16", "int32"]
Layout = Literal["channels_first", "channels_last", "NCHW4"]
Activation = Literal["identity", "relu", "sigmoid", "tanh", "elu", "h_swish", "silu"]

OPS: tuple[Op, ...] = get_args(Op)
FLOATS: tuple[Dtype, ...] = ("float32", "float16", "bfloat16")
PLAIN_LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")
ITEM_BYTES: dict[Dtype, int] = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "int32": 4}
_MOST_ITEMS = 8

# The first spelling of each word is the one that keys use.
SPELLINGS: dict[str, tuple[str, ...]] = {
    "convolution": ("conv",),
    "inner_product": ("ip", "linear", "fc", "matrix_multiplication"),
    "forward": ("fwd", "fprop"),
    "backward_data": ("dgrad", "bwd_data", "bwd_d", "backward_input"),
    "backward_filter": ("wgrad", "bwd_filter", "bwd_w", "backward_weight", "backward_weights"),
    "cross_correlation": ("correlation",),
    "float32": ("f32", "fp32", "float", "single"),
    "float16": ("f16", "fp16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("i8", "s8"),
    "int32": ("i32", "s32"),
    "tf32": ("tf32", "tensorfloat32"),
    "channels_first": ("nchw", "ncw", "ncl", "ncdhw", "contiguous_format"),
    "channels_last": ("nhwc", "nwc", "nlc", "ndhwc", "channels_last_3d"),
    "NCHW4": ("nchw4",),
    "identity": ("none",),
    "h_swish": ("hardswish", "hard_swish", "hswish"),
    "silu": ("swish",),
}


def spelled(words: Any) -> Callable[[object], Any]:
    """A function that maps any usual spelling to the member of the Literal type `words`."""
    members = get_args(words)
    table = {name: word for word in members for name in (word.lower(), *SPELLINGS.get(word, ()))}

    def read(value: object) -> Any:
        if type(value) is str and value in table:
            return table[value]
        text = str(value).strip().lower().removeprefix("torch.").replace("-", "_").replace(" ", "_")
        if text not in table:
            raise ValueError(f"{value!r:.60} is not one of {', '.join(members)}")
        return table[text]

    return read


def whole_number(value: object) -> int:
    """An int from an int, a float without a fraction, or digits. Never from a bool."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,18}(\.0*)?\s*", value):
        return int(value.partition(".")[0])
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if hasattr(value, "__index__") and not isinstance(value, bool):
        return int(value.__index__())
    raise ValueError(f"{value!r:.60} is not a whole number")


def items(value: object) -> list[Any]:
    """The items of a list, of a lone number, or of text such as `64x3x7x7` or `(1, 2)`."""
    if isinstance(value, str):
        text = value.strip().removeprefix("torch.Size").strip("[]() ").removesuffix(",")
        value = re.split(r"\s*[,;xX\u00d7]\s*|\s+", text, maxsplit=_MOST_ITEMS) if text else []
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if len(listed) > _MOST_ITEMS:
        raise ValueError("has too many entries: give one for each axis")
    return listed


WholeNumber = Annotated[int, BeforeValidator(whole_number)]
AnyOp = Annotated[Op, BeforeValidator(spelled(Op))]
AnyDtype = Annotated[Dtype, BeforeValidator(spelled(Dtype))]
AnyCompute = Annotated[Compute, BeforeValidator(spelled(Compute))]
AnyLayout = Annotated[Layout, BeforeValidator(spelled(Layout))]
