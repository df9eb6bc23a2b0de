"""Rules for the operators that make, take apart, rearrange and combine complex tensors."""

import cmath
import operator
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ptekit.exir_ext.graph.expressions import Expression, Length, Site
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op
from ptekit.exir_ext.spectra.parts import Complex, Signal, product, real_part
from ptekit.exir_ext.spectra.table import in_parts
from ptekit.exir_ext.torch_internals import schema_of
from ptekit.exir_ext.verdict import require

# Powers up to this are computed by multiplying, which is more exact than the polar form.
_LARGEST_MULTIPLIED_POWER = 4


def _on_each_part(data: Sequence[str], site: Site, *values: Any) -> Complex:
    """Calls the operator on the real parts of the arguments named in `data`, and then on the imaginary."""
    op = aten_op(site.origin)
    # A part need not have the strides that a view of the whole relied on.
    target = aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op

    def call(part: str) -> Expression:
        def part_of(value: Any, is_data: bool) -> Any:
            if isinstance(value, torch.dtype):
                return value.to_real()
            if is_data and isinstance(value, Expression):
                return value if part == "real" else Complex.of(value).imag
            has_parts = isinstance(value, Complex) or (is_data and isinstance(value, int | float | complex))
            return getattr(value, part) if has_parts else value

        args = []
        kwargs = {}
        for parameter, value in zip(schema_of(op).arguments, values, strict=True):
            is_data = parameter.name in data
            require(is_data or not isinstance(value, complex), "a setting is a complex number")
            value = map_aggregate(value, partial(part_of, is_data=is_data))
            if parameter.kwarg_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return site.call(target, *args, **kwargs)

    return Complex(call("real"), call("imag"))


def _additive(*ops: Any, data: Sequence[str] = ()) -> None:
    """Registers operators that treat both parts alike. `data` names the arguments that may also be real."""
    in_parts(*ops)(partial(_on_each_part, data))


_additive(
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.flatten.using_ints),
    *(aten.unflatten.int, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default),
    *(aten.lift_fresh_copy.default, aten.permute.default, aten.transpose.int, aten.t.default),
    *(aten.slice.Tensor, aten.select.int, aten.split_with_sizes.default, aten.unfold.default),
    *(aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.diagonal.default),
    *(aten.expand.default, aten.repeat.default, aten.flip.default, aten.roll.default),
    *(aten.neg.default, aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.cumsum.default, aten.tril.default, aten.triu.default),
    *(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.empty.memory_format),
)
_additive(aten.cat.default, aten.stack.default, data=["tensors"])
_additive(aten.pad.default, aten.constant_pad_nd.default, data=["value"])
_additive(aten.masked_fill.Scalar, aten.masked_fill.Tensor, data=["value"])
_additive(aten.where.self, data=["self", "other"])
_additive(aten.full.default, aten.full_like.default, data=["fill_value"])
_additive(aten.scalar_tensor.default, data=["s"])
_additive(aten.slice_scatter.default, aten.select_scatter.default, data=["src"])
_additive(aten.index_put.default, data=["values"])


@in_parts(operator.getitem)
def _getitem(site: Site, results: Complex, index: int) -> Complex:
    return results.map(lambda part: part.apply(operator.getitem, index))


def index_by_mask(site: Site, z: Complex, _indices: Any) -> Complex:
    """Indexes the pairs, with a copy of the call that keeps the symbol of its data-dependent size."""
    pairs = z.as_pairs()
    with site.editor.graph.inserting_before(site.origin):
        selected = site.editor.graph.node_copy(site.origin)
    selected.update_arg(0, pairs.node)
    selected.meta["val"] = pairs.value.new_empty(*site.origin.meta["val"].shape, 2)
    return _view_as_complex(site, site.read(selected))


@in_parts(aten.copy.default)
def _copy(site: Site, target: Signal, source: Signal, non_blocking: bool) -> Signal:
    def onto_target(part: Expression) -> Expression:
        return real_part(target).apply(aten.copy.default, part)

    return (
        Complex.of(source).map(onto_target) if isinstance(target, Complex) else onto_target(real_part(source))
    )


@in_parts(aten.sym_size.int)
def _size(site: Site, z: Complex, axis: int) -> Expression:
    return z.real.apply(aten.sym_size.int, axis)


@in_parts(*CASTS)
def _cast(site: Site, x: Signal, *_: Any) -> Signal:
    dtype = site.origin.meta["val"].dtype
    require(dtype != torch.bool, "it tests both parts")
    return Complex.of(x) if dtype.is_complex else real_part(x).to(dtype)


@in_parts(aten.complex.default)
def _complex(site: Site, real: Expression, imag: Expression) -> Complex:
    return Complex(*(part.apply(aten.expand.default, _broadcast(real, imag)) for part in (real, imag)))


def _broadcast(one: Expression, other: Expression) -> list[Length]:
    pairs = zip_longest(reversed(one.sizes()), reversed(other.sizes()), fillvalue=1)
    return [second if first == 1 else first for first, second in pairs][::-1]


@in_parts(aten.polar.default)
def _polar(site: Site, magnitude: Expression, angle: Expression) -> Complex:
    return Complex.polar(magnitude, angle)


@in_parts(aten.view_as_complex.default)
def _view_as_complex(site: Site, pairs: Expression) -> Complex:
    return Complex(*(pairs.apply(aten.select.int, -1, index) for index in range(2)))


@in_parts(aten.view_as_real.default)
def view_as_real(site: Site, z: Complex) -> Expression:
    # `z.real` and `z.imag` become these selections when a program is functionalized.
    for user in list(site.origin.users):
        args = arguments(user) if aten_op(user) is aten.select.int else {}
        if args.get("dim") in (-1, z.real.rank) and isinstance(args["index"], int):
            site.substitute([z.real, z.imag][args["index"]], user)
    return z.as_pairs()


@in_parts(aten.real.default)
def _real(site: Site, z: Complex) -> Expression:
    return z.real


@in_parts(aten.imag.default)
def _imag(site: Site, z: Complex) -> Expression:
    return z.imag


@in_parts(aten._conj.default, aten.conj.default, aten.conj_physical.default, aten._conj_physical.default)
def _conj(site: Site, z: Complex) -> Complex:
    return z.conj()


@in_parts(aten.resolve_conj.default, aten.resolve_neg.default)
def _resolve(site: Site, z: Complex) -> Complex:
    return z


@in_parts(aten._neg_view.default)
def _negated_view(site: Site, x: Signal) -> Signal:
    return x * -1


@in_parts(aten.abs.default)
def _abs(site: Site, z: Complex) -> Expression:
    # A power spectrum needs neither the root nor the scaling before it.
    for user in filter(_is_square, list(site.origin.users)):
        site.substitute(z.squared_abs(), user)
    return z.abs()


def _is_square(node: Node) -> bool:
    op = aten_op(node)
    return op is aten.square.default or (op is aten.pow.Tensor_Scalar and bool(node.args[1] == 2))


@in_parts(aten.angle.default)
def _angle(site: Site, z: Complex) -> Expression:
    return z.angle()


@in_parts(aten.atan2.default, aten.arctan2.default)
def _phase(site: Site, imag: Expression, real: Expression) -> Expression:
    require(real.dtype == imag.dtype == torch.float32, "the series is only as exact as float32")
    return Complex(real, imag).angle()


@in_parts(aten.sgn.default)
def _sign(site: Site, z: Complex) -> Complex:
    magnitude = z.abs()
    return z / magnitude.apply(aten.masked_fill.Scalar, magnitude.apply(aten.eq.Scalar, 0), 1)


@in_parts(aten.add.Tensor, aten.add.Scalar)
def _add(site: Site, left: Any, right: Any, alpha: Any = 1) -> Complex:
    if alpha != 1:
        right = _multiply(site, right, alpha)
    imaginary = [term.imag for term in (left, right) if isinstance(term, Complex | complex)]
    real = getattr(left, "real", left) + getattr(right, "real", right)
    imag = sum(imaginary[1:], imaginary[0])
    return Complex(real, imag if isinstance(imag, Expression) else real.apply(aten.full_like.default, imag))


@in_parts(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(site: Site, left: Any, right: Any, alpha: Any = 1) -> Complex:
    return _add(site, left, right, -alpha)


@in_parts(aten.rsub.Tensor, aten.rsub.Scalar)
def _subtract_from(site: Site, right: Any, left: Any, alpha: Any = 1) -> Complex:
    return _add(site, left, right, -alpha)


@in_parts(aten.mul.Tensor, aten.mul.Scalar)
def _multiply(site: Site, left: Any, right: Any) -> Any:
    if isinstance(left, Expression) and isinstance(right, complex):
        return product(operator.mul, left, right)
    return left * right


@in_parts(aten.div.Tensor, aten.div.Scalar)
def _divide(site: Site, left: Any, right: Any) -> Complex:
    if isinstance(right, complex):
        return _multiply(site, left, 1 / right)
    return left / right if isinstance(left, Complex) else _reciprocal(site, right) * left


@in_parts(aten.reciprocal.default)
def _reciprocal(site: Site, z: Complex) -> Complex:
    return z.reciprocal()


@in_parts(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(site: Site, left: Complex, right: Complex) -> Complex:
    return product(partial(site.call, aten_op(site.origin)), left, right)


@in_parts(aten.linear.default)
def _linear(site: Site, x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    result = product(partial(site.call, aten.linear.default), x, weight)
    return result + bias if bias else result


@in_parts(aten.exp.default)
def _exp(site: Site, z: Complex) -> Complex:
    return Complex.polar(z.real.apply(aten.exp.default), z.imag)


@in_parts(aten.log.default)
def _log(site: Site, z: Complex) -> Complex:
    return Complex(z.abs().apply(aten.log.default), z.angle())


@in_parts(aten.pow.Tensor_Scalar)
def _power(site: Site, z: Signal, exponent: Any) -> Complex:
    require(isinstance(exponent, int | float), "its exponent is complex or dynamic")
    z = Complex.of(z)
    if exponent not in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return Complex.polar(z.abs().apply(aten.pow.Tensor_Scalar, exponent), z.angle() * exponent)
    result = z
    for _ in range(int(exponent) - 1):
        result = result * z
    return result


@in_parts(aten.pow.Scalar)
def _power_of_number(site: Site, base: complex, exponent: Signal) -> Complex:
    require(base != 0, "zero has no logarithm")
    return _exp(site, _multiply(site, exponent, cmath.log(base)))


@in_parts(aten.sqrt.default)
def _sqrt(site: Site, z: Complex) -> Complex:
    return _power(site, z, 0.5)
