"""The kinds of line that a random program is made of. In the templates, {x} and {y} are tensors and {d} a dimension."""

import math

import torch
from fuzz.programs import DTYPES, SIZES

_UNARY = [
    *(f"{{x}}.{name}()" for name in "neg abs relu sign floor round square clone contiguous isnan logical_not".split()),
    *("{x} * 2", "{x} + 1", "{x} - 0.5", "3 - {x}", "{x} / 4", "{x} // 3", "{x} % 3", "{x} > 0", "~{x}", "{x} >> 1"),
    *("{x}.clamp(-1, 2)", "{x}.nan_to_num(0.0, 4.0, -4.0)", "{x}.tril()", "{x}.triu(1)", "torch.zeros_like({x})"),
    "{x}.float().nan_to_num(0.0, 0.0, 0.0).clamp(-99, 99).to(torch.int32)",
]
_SMOOTH = [
    *(f"{{x}}.{name}()" for name in "tanh sigmoid sin erf".split()),
    *("{x}.clamp(-8, 8).exp()", "({x}.abs() + 1).log()", "{x}.abs().sqrt()", "F.gelu({x}.clamp(-8, 8))"),
]
_BINARY = [
    *(f"{{x}} {operator} {{y}}" for operator in "+ + - * * < >= == != & | ^".split()),
    *("torch.maximum({x}, {y})", "torch.minimum({x}, {y})", "torch.where({y} > 0, {x}, {y})"),
    *("{x}.masked_fill({y} > 0, 1)", "{x} / {y}.masked_fill({y} == 0, 1)"),
]
_VIEWS = [
    *("{x}.transpose({d}, -1)", "{x}.movedim({d}, 0)", "{x}.unsqueeze({d})", "{x}.squeeze()", "{x}.flatten()"),
    *("{x}.flatten({d})", "{x}[1:]", "{x}[..., ::2]", "{x}[..., 1:-1]", "{x}[:1]", "{x}[-1]", "{x}[..., 0]"),
    *("{x}.diagonal(0, 0, -1)", "{x}.chunk(2, {d})[-1]", "{x}.unflatten({d}, (-1, 2))", "{x}.reshape(3, -1)"),
    *("{x}.unfold({d}, 3, 2)", "{x}[None].expand(3, *{x}.shape)", "{x}.flip({d})", "{x}.roll(2, {d})"),
    *("F.pad({x}, (1, 2))", "{x}.repeat_interleave(2, {d})", "torch.cat([{x}, {x}.flip(0)], {d})"),
]
# How many results these have, or how many dimensions, must be known while compiling.
_NEED_SIZES = {"{x}.squeeze()", "{x}.chunk(2, {d})[-1]"}
_SELECTIONS = [
    *(f"{{x}}.{name}({{d}})" for name in "amax amin argmax argmin any all count_nonzero".split()),
    *("{x}.amax({d}, keepdim=True)", "{x}.max({d}).indices", "{x}.max()", "{x}.argmin()", "{x}.cummax({d}).values"),
]
_SUMS = ["{x}.sum({d})", "{x}.sum({d}, keepdim=True)", "{x}.sum()", "{x}.sum((0, -1))", "{x}.cumsum({d})"]
_ROUNDED_REDUCTIONS = [
    *("{x}.mean({d})", "{x}.var({d}, correction=0)", "{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.logsumexp({d})"),
    *("{x}.norm(dim={d})", "F.layer_norm({x}, {x}.shape[-1:])"),
]
_IN_PLACE = [
    *("{x}.add_({y})", "{x}.mul_({y})", "{x}.copy_({y})", "{x}.masked_fill_({y} > 0, 1)", "{x}.neg_()", "{x}.zero_()"),
    *(
        "{x}.clamp_(min=0)",
        "{x}[..., :1] = 1",
        "{x}[::2] += 1",
        "{x}[{x} > 1] = 0",
        "{x}[..., 1:] = {x}[..., :-1].clone()",
    ),
]


def _dimension(writer, name):
    return writer.choose(range(max(1, writer.values[name].dim())))


def _fill(writer, templates, x, **others):
    return writer.choose(templates).format(x=x, d=_dimension(writer, x), **others)


def unary(writer):
    writer.define(_fill(writer, _UNARY, writer.pick()))


def smooth(writer):
    writer.define(_fill(writer, _SMOOTH, writer.pick()), exact=False)


def cast(writer):
    name, dtype = writer.pick(), writer.choose(DTYPES)
    if dtype.is_floating_point or dtype == torch.bool or not writer.values[name].is_floating_point():
        writer.define(f"{name}.to({dtype})")


def binary(writer):
    x = writer.pick()
    y = writer.partner(x)
    x, y = (y, x) if writer.chance(3) else (x, y)
    writer.define(_fill(writer, _BINARY, x, y=y))


def view(writer):
    name = writer.pick(exact=False)
    templates = [view for view in _VIEWS if not (writer.has_sizes_from_data and view in _NEED_SIZES)]
    writer.define(_fill(writer, templates, name), exact=name not in writer.inexact)


def join(writer):
    x = writer.pick()
    y = writer.partner(x)
    writer.define(
        _fill(
            writer, ["torch.cat([{x}, {y}.expand_as({x})], {d})", "torch.stack([{y}.expand_as({x}), {x}], -1)"], x, y=y
        )
    )


def selection(writer):
    writer.define(_fill(writer, _SELECTIONS, writer.pick()))


def total(writer):
    name = writer.pick()
    if writer.sums_exactly(name):
        writer.define(_fill(writer, _SUMS, name))


def rounded_reduction(writer):
    name = writer.pick()
    if (
        writer.values[name].dtype in (torch.float32, torch.float64)
        and writer.values[name].numel()
        and writer.sums_exactly(name)
    ):
        writer.define(_fill(writer, _ROUNDED_REDUCTIONS, name), exact=False)


def contraction(writer):
    x = writer.pick()
    values = writer.values[x]
    if (
        values.dim()
        and values.dtype in (torch.float32, torch.float64, torch.int64)
        and writer.sums_exactly(x)
        and values.isfinite().all()
    ):
        y = writer.argument(writer.data((values.shape[-1], writer.choose(SIZES)), values.dtype).nan_to_num(0, 0, 0))
        writer.define(f"{x} @ {y}", exact=values.abs().sum() < 10_000)


def gather(writer):
    x = writer.pick(exact=False)
    shape, d, exact = list(writer.values[x].shape), _dimension(writer, x), x not in writer.inexact
    if not shape or not shape[d]:
        return
    count, either = writer.size(shape[:d] + shape[d + 1 :]), (torch.int64, torch.int32)
    match writer.choose(["select", "subscript", "gather", "pair"]):
        case "select":
            writer.define(f"{x}.index_select({d}, {writer.index([count], shape[d], dtypes=either)})", exact)
        case "subscript":
            index = writer.index([count, 2][: writer.choose([1, 2])], shape[d], negative=True, dtypes=either)
            writer.define(f"{x}[{':, ' * d}{index}]", exact)
        case "gather":
            smaller = [count if n == d else max(0, size - writer.chance(4)) for n, size in enumerate(shape)]
            writer.define(f"{x}.gather({d}, {writer.index(smaller, shape[d])})", exact)
        case "pair" if len(shape) > 1 and shape[0] and shape[-1]:
            writer.define(f"{x}[{writer.index([count], shape[0])}, ..., {writer.index([count], shape[-1])}]", exact)


def masked(writer):
    writer.has_sizes_from_data = True
    writer.define(_fill(writer, ["{x}[{x} > 0]", "{x}.nonzero()", "{x}[{x} != 0].sign().sum()"], writer.pick()))


def single(writer):
    """A size from data that is 1, and broadcasts."""
    writer.has_sizes_from_data = True
    x, y = writer.pick(), writer.pick()
    count = writer.values[x].numel()
    mask = writer.argument((torch.arange(count) == writer.choose(range(max(count, 1)))).view(writer.values[x].shape))
    writer.define(writer.choose([f"{x}[{mask}] * {y}", f"{y}.maximum({x}[{mask}])", f"{y}[{y} > 0] - {x}[{mask}]"]))


def _is_writable(writer, name):
    """Eager leaves open what happens where a write meets memory that overlaps itself."""
    x = writer.values[name]
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )
    return places.unique().numel() == x.numel()


def _apart(writer, target, source):
    first, second = (writer.values[name].untyped_storage().data_ptr() for name in (target, source))
    return f"{source}.clone()" if first == second else source


def mutate(writer):
    x = writer.pick()
    if _is_writable(writer, x):
        writer.run(_fill(writer, _IN_PLACE, x, y=_apart(writer, x, writer.partner(x, same_dtype=True))))


def _source(writer, x, shape):
    """A tensor of this shape: one that the program has computed, if there is one."""
    dtype = writer.values[x].dtype
    fitting = [
        n for n, y in writer.values.items() if (list(y.shape), y.dtype) == (shape, dtype) and n not in writer.inexact
    ]
    return writer.choose(fitting) if fitting else writer.new(shape, dtype)


def scatter(writer):
    x = writer.pick()
    shape, d = list(writer.values[x].shape), _dimension(writer, x)
    if not shape or not shape[d]:
        return
    kind = writer.choose(["index_add", "scatter_add", "scatter_reduce", "index_put", "scatter", "index_copy"])
    overwrites = kind in ("scatter", "index_copy")
    others = shape[:d] + shape[d + 1 :]
    lengths = [
        y.shape[d] for y in writer.values.values() if y.dim() > d and [*y.shape[:d], *y.shape[d + 1 :]] == others
    ]
    count = writer.choose([*lengths[-2:], writer.size(others)])
    count = min(count, shape[d]) if overwrites else count
    wide = [count if n == d else size for n, size in enumerate(shape)]
    if math.prod(max(size, 1) for size in wide) > 2 * writer.most_elements:
        return
    if kind.startswith("index"):
        index, source = (
            writer.index([count], shape[d], unique_along=0 if overwrites else None),
            _source(writer, x, wide),
        )
    else:
        smaller = [size if n == d else max(0, size - writer.chance(4)) for n, size in enumerate(wide)]
        index = writer.index(smaller, shape[d], unique_along=d if overwrites else None)
        source = _source(writer, x, [size + writer.chance(5) for size in wide])
    if not overwrites and not writer.sums_exactly(x, source):
        return
    reducer = writer.choose(["amax", "amin", "sum", "mean"])
    in_place = writer.chance(3) and _is_writable(writer, x) and (kind != "scatter_reduce" or reducer != "mean")
    source = _apart(writer, x, source) if in_place else source
    arguments = {
        "scatter_reduce": f"{d}, {index}, {source}, {reducer!r}, include_self={writer.chance(2)}",
        "index_put": f"({index},), {source}, accumulate=True",
    }.get(kind, f"{d}, {index}, {source}")
    if in_place:
        writer.run(f"{x}.{kind}_({arguments})")
    else:
        writer.define(f"{x}.{kind}({arguments})", exact=kind != "scatter_reduce" or reducer != "mean")


def branch(writer):
    x = writer.pick()
    condition = _fill(writer, ["({x} > 0).sum() % 2 == 0", "({x} > 2).any()"], writer.pick())
    writer.define(f"{x} * 2 if {condition} else {x}.flip(0) + 1")


STEPS = [
    *(unary, binary, view, total, gather, scatter, mutate, selection),
    *(unary, binary, view, total, gather, scatter, mutate, view, binary),
    *(smooth, cast, join, rounded_reduction, contraction, masked, single, branch),
]
