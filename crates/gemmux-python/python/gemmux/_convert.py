"""Products whose arguments must first become arrays of types that go together."""

from math import prod
from typing import Any

from ._libraries import Library, Options, is_integer, kind_of, unsupported
from ._native import result_shape


def convert_and_multiply(
    library: Library, a: Any, b: Any, out: Any, bias: Any, options: Options
) -> Any:
    beta, triangle = options[1], options[5]
    if beta and out is None:
        raise ValueError("beta scales what out holds: pass an out")
    a, b = library.adopt("a", a), library.adopt("b", b)
    dtype = library.common_type(a.dtype, b.dtype)
    if out is not None:
        library.check_output(out)
        if beta and out.dtype != library.accumulator(dtype):
            dtype = library.common_type(dtype, out.dtype)
        if kind_of(out.dtype) < kind_of(dtype):
            raise TypeError(f"out holds {out.dtype}, and can't take a product of {dtype}")
    a, b = library.as_operand(a, dtype), library.as_operand(b, dtype)
    if library.common_type(a.dtype, b.dtype) != dtype:
        # A wider `out` raises the whole product's type, and converting the smaller operand does that.
        if prod(a.shape) <= prod(b.shape):
            a = library.cast(a, dtype)
        else:
            b = library.cast(b, dtype)
    # What the kernels read a bias in, and write a result in.
    direct = (dtype, library.accumulator(dtype))

    def nearest_direct(other: Any) -> Any:
        """Floats lose nothing on their way to another type, and integers wrap as in NumPy."""
        return other if other in direct else direct[0 if is_integer(dtype) else 1]

    def product_in(fresh: Any) -> Any:
        if not library.multiply(a, b, fresh, bias, options):
            raise unsupported(a.dtype, b.dtype)
        return fresh

    written = dtype if out is None else nearest_direct(out.dtype)
    if bias is not None:
        bias = library.adopt("bias", bias)
        library.common_type(dtype, bias.dtype)
        # Python's integers are signed, and may be added to an unsigned product all the same.
        if kind_of(bias.dtype) > kind_of(written) + ("uint" in str(written)):
            raise TypeError(f"a bias of {bias.dtype} can't be added to a product of {written}")
        bias = library.cast(bias, written if is_integer(dtype) else nearest_direct(bias.dtype))
    if out is None:
        result = library.empty(result_shape(a.shape, b.shape), dtype)
        if triangle:
            result[...] = 0
        return library.as_result(product_in(result))
    if out.dtype not in direct or not library.multiply(a, b, out, bias, options):
        apart = library.empty(out.shape, written)
        if beta:
            apart[...] = out
        product_in(apart)
        if triangle:
            inside = library.mask(out.shape[-2:], triangle)
            out[..., inside] = library.cast(apart[..., inside], out.dtype)
        else:
            out[...] = apart
    return out
