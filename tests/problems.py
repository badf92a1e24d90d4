"""Problems for tests: by key, and small random ones over every field."""

from convkernels.errors import InvalidProblem
from convkernels.form import Form
from convkernels.problem import Problem

ACTIVATIONS = ["identity", "relu", "sigmoid", "tanh", "elu", "h_swish", "silu"]


def form_of(key):
    return Form.of(Problem.from_key(key))


def random_problem(rng, **fixed):
    """A valid Problem with the given fields. `rng` is a `random.Random` or a NumPy Generator.

    Besides Problem's fields, `rank` can be fixed. Shapes lean towards the special cases that
    algorithms single out: pointwise, depthwise, patches, and channels that fill whole vectors.
    """
    for _ in range(1000):
        try:
            return Problem.parse(_draw(rng, dict(fixed)))
        except InvalidProblem as error:
            last = error
    raise ValueError(f"no valid problem has {fixed}: {last}")


def _draw(rng, fields):
    def pick(*options):
        return options[int(rng.random() * len(options))]

    def field(name, *options):
        return fields.setdefault(name, pick(*options))

    inner_product = field("kind", *["convolution"] * 9, "inner_product") == "inner_product"
    dtype = field("dtype", "float32", "float32", "float16", "bfloat16", "bfloat16", "int8")
    if dtype == "int8":
        field("op", "forward")
        field("layout", "channels_first", "channels_last", "NCHW4")
        field("output_dtype", "int8", "int8", "int32", "float32")
    field("op", "forward", "backward_data", "backward_filter")
    field("layout", "channels_first", "channels_last")
    field("output_dtype", dtype, dtype, dtype, "float32")
    field("bias_dtype", dtype, "float32")
    lower = {"float32": "tf32", "float16": "float16"}.get(dtype, "float32")
    field("compute", "float32", "float32", "float32", lower)
    field("bias", False, False, True, True, "full")
    field("residual", False, False, False, True)
    field("activation", *["identity"] * 5, *ACTIVATIONS)

    rank = fields.pop("rank", pick(0, 0, 1, 2, 3) if inner_product else pick(1, 2, 2, 3))
    sizes = [pick(*range(1, (9, 34, 14, 8)[rank])) for _ in range(rank)]
    batch, vector = pick(1, 2, 3, 5), 4 if fields["layout"] == "NCHW4" else 1
    near, far = (pick(1, 2, 3, 4, 5, 8, 8, 16) * vector for _ in range(2))
    if inner_product:
        return {"input": [batch, near, *sizes], "filter": [far, near, *sizes], **fields}

    shape = pick("general", "general", "general", "plain", "pointwise", "depthwise", "patches")
    groups = field("groups", *((2, 3, 8) if shape == "depthwise" else (1, 1, 1, 1, 2, 3, 4)))
    if shape == "depthwise":
        near, far = vector, pick(1, 1, 2) * vector
    window = [1 if shape == "pointwise" else pick(1, 2, 3, 3, 4, 5) for _ in sizes]
    strides = [pick(1, 1, 1, 2, 2, 3) for _ in sizes]
    field("stride", {"patches": window, "plain": 1}.get(shape, strides))
    if shape in ("general", "depthwise"):
        field("dilation", [pick(1, 1, 1, 2, 3) for _ in sizes])
        uneven = [[pick(-1, 0, 0, 1, 2, 4), pick(-2, 0, 0, 1, 3)] for _ in sizes]
        field("padding", uneven, [size // 2 for size in window])
    elif shape == "plain":
        field("padding", 0, [size // 2 for size in window])
    field("mode", "cross_correlation", "cross_correlation", "convolution")
    weights = [groups * far, near, *window]
    if field("transposed", False, False, False, True):
        field("output_padding", [pick(0, 0, 0, 1, 2) for _ in sizes])
        weights = [groups * near, far, *window]
    return {"input": [batch, groups * near, *sizes], "filter": weights, **fields}
