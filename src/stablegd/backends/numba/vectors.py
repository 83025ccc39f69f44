"""Explicit SIMD for Numba: a Python function runs once, at compile time, and emits vector code.

LLVM's own vectoriser neither holds a block of a matrix product in registers nor inlines `exp`, and
those two are most of the kernel's speed. The emitted code uses only generic LLVM vectors, so it
compiles for any processor.
"""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# Two registers with AVX2 or AVX-512, and four with NEON.
VECTOR_BYTES = 128 if "+avx512f" in get_host_cpu_features().split(",") else 64

# A multiply and an add may fuse. Nothing is reordered, so every sum has one fixed order.
_FUSE = ("contract",)


class Index:
    """An integer that is known only when the kernel runs."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = cgutils.intp_t(value) if isinstance(value, int) else value

    def _operand(self, other: "Index | int") -> Any:
        return other.value if isinstance(other, Index) else cgutils.intp_t(other)

    def __add__(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.add(self.value, self._operand(other)))

    def __sub__(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.sub(self.value, self._operand(other)))

    def __mul__(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.mul(self.value, self._operand(other)))

    def __floordiv__(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.udiv(self.value, self._operand(other)))

    def __mod__(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.urem(self.value, self._operand(other)))

    def at_most(self, other: "Index | int") -> "Index":
        builder, limit = self.builder, self._operand(other)
        lesser = builder.select(builder.icmp_signed("<", self.value, limit), self.value, limit)
        return Index(builder, lesser)

    def count(self, step: int = 1) -> Iterator["Index"]:
        """Emit `for i in range(0, self, step)` around the body of the caller's loop."""
        limits = self._operand(0), self.value, self._operand(step)
        with cgutils.for_range_slice(self.builder, *limits) as (index, _):
            yield Index(self.builder, index)

    def equals(self, number: int) -> Any:
        """Emit `if self == number` around the body of the caller's `with` block."""
        return self.builder.if_then(
            self.builder.icmp_signed("==", self.value, self._operand(number))
        )


class Vector:
    """Several floats, with arithmetic lane by lane. A Python number fills every lane."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.single: bool = value.type.element == ir.FloatType()

    def like(self, other: "Vector | float") -> "Vector":
        """Return `other` as a vector of this one's type."""
        if isinstance(other, Vector):
            return other
        kind = self.value.type
        return Vector(self.builder, ir.Constant(kind, [kind.element(float(other))] * kind.count))

    def _apply(self, operation: Any, other: "Vector | float") -> "Vector":
        return Vector(self.builder, operation(self.value, self.like(other).value, flags=_FUSE))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.builder.fadd, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.builder.fsub, other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.builder.fmul, other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.builder.fdiv, other)

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __abs__(self) -> "Vector":
        bits = self._bits()
        magnitude = (1 << (bits.type.element.width - 1)) - 1
        return self._from_bits(self.builder.and_(bits, _filled(bits.type, magnitude)))

    def _select(self, test: str, limit: float, yes: "Vector | float", no: "Vector") -> "Vector":
        condition = self.builder.fcmp_ordered(test, self.value, self.like(limit).value)
        return Vector(self.builder, self.builder.select(condition, self.like(yes).value, no.value))

    def at_least(self, limit: float) -> "Vector":
        """Return max(self, limit). NaN stays NaN."""
        return self._select("<", limit, limit, self)

    def at_most(self, limit: float) -> "Vector":
        """Return min(self, limit). NaN stays NaN."""
        return self._select(">", limit, limit, self)

    def if_negative(self, yes: "Vector", no: "Vector") -> "Vector":
        """Return `yes` in the lanes where self < 0, and `no` in the others."""
        return self._select("<", 0.0, yes, no)

    def polynomial(self, coefficients: Sequence[float]) -> "Vector":
        """Return Σ_i coefficients[i]·self^i, by Horner's rule."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def rounded_power(self) -> tuple["Vector", "Vector"]:
        """Return the nearest integer k, and 2^k, which must be a normal float.

        Adding 1.5·2^mantissa rounds to an integer and leaves it in the lowest bits, from where one
        shift moves it into the exponent.
        """
        mantissa, bias = (23, 127) if self.single else (52, 1023)
        offset = 1.5 * 2**mantissa + bias
        shifted = self + offset
        bits = shifted._bits()
        power = self._from_bits(self.builder.shl(bits, _filled(bits.type, mantissa)))
        return shifted - offset, power

    def repeated(self, times: int) -> "Vector":
        """Return this vector, end to end with itself."""
        order = [*range(self.value.type.count)] * times
        lanes = ir.VectorType(cgutils.int32_t, len(order))(order)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, lanes))

    def total(self) -> Any:
        """Return the sum of the lanes as one LLVM float, by adding halves."""
        builder, value = self.builder, self.value
        while (half := value.type.count // 2) > 0:
            lanes = ir.VectorType(cgutils.int32_t, half)
            low = builder.shuffle_vector(value, value, lanes(list(range(half))))
            high = builder.shuffle_vector(value, value, lanes(list(range(half, 2 * half))))
            value = builder.fadd(low, high)
        return builder.extract_element(value, cgutils.int32_t(0))

    def _bits(self) -> Any:
        integers = ir.VectorType(ir.IntType(32 if self.single else 64), self.value.type.count)
        return self.builder.bitcast(self.value, integers)

    def _from_bits(self, bits: Any) -> "Vector":
        return Vector(self.builder, self.builder.bitcast(bits, self.value.type))


def _filled(kind: Any, number: int) -> Any:
    return ir.Constant(kind, [kind.element(number)] * kind.count)


class Sum:
    """A running total that stays in registers across an emitted loop."""

    def __init__(self, zero: Vector) -> None:
        self._builder = zero.builder
        self._slot = cgutils.alloca_once_value(zero.builder, zero.value)

    @property
    def vector(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def add(self, term: Vector) -> None:
        self._builder.store((self.vector + term).value, self._slot)


class Array:
    """A C-ordered array of the workspace. Indices left off at the end are 0."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self._element, self._itemsize = context.get_data_type(kind.dtype), kind.dtype.bitwidth // 8
        self._lanes = VECTOR_BYTES // self._itemsize
        self.shape = [Index(builder, size) for size in cgutils.unpack_tuple(builder, array.shape)]

    def _pointer(self, indices: Sequence[Index], vectors: bool) -> Any:
        # A constant length for the last axis lets LLVM fold it into the addresses.
        sizes: list[Index | int] = [*self.shape[:-1], self._lanes if vectors else self.shape[-1]]
        offset = indices[0]
        for axis in range(1, len(sizes)):
            offset = offset * sizes[axis] + (indices[axis] if axis < len(indices) else 0)
        return self._builder.gep(self._data, [offset.value], inbounds=True)

    def zero(self) -> Vector:
        return Vector(self._builder, ir.Constant(ir.VectorType(self._element, self._lanes), None))

    def load(self, *indices: Index, count: int = 1) -> Vector:
        """Read `count` adjacent vectors as one. The last axis must be one vector long."""
        kind = ir.VectorType(self._element, self._lanes * count)
        pointer = self._builder.bitcast(self._pointer(indices, True), kind.as_pointer())
        return Vector(self._builder, self._builder.load(pointer, align=self._itemsize))

    def store(self, vector: Vector, *indices: Index) -> None:
        kind = vector.value.type
        pointer = self._builder.bitcast(self._pointer(indices, True), kind.as_pointer())
        self._builder.store(vector.value, pointer, align=self._itemsize)

    def add(self, vector: Vector, *indices: Index) -> None:
        count = vector.value.type.count // self._lanes
        self.store(self.load(*indices, count=count) + vector, *indices)

    def broadcast(self, *indices: Index) -> Vector:
        """Read one number into every lane."""
        builder, zero = self._builder, self.zero().value
        number = builder.load(self._pointer(indices, False))
        first = builder.insert_element(zero, number, cgutils.int32_t(0))
        everywhere = ir.Constant(ir.VectorType(cgutils.int32_t, self._lanes), None)
        return Vector(builder, builder.shuffle_vector(first, zero, everywhere))

    def integer(self, *indices: Index) -> Index:
        """Read one entry of an array of indices."""
        return Index(self._builder, self._builder.load(self._pointer(indices, False)))

    def store_total(self, vector: Vector, *indices: Index) -> None:
        """Write the sum of a vector's lanes as one number."""
        self._builder.store(vector.total(), self._pointer(indices, False))


def emitted(body: Callable[..., None]) -> Any:
    """Make `body` callable from Numba, on arrays, integers and named tuples of them."""

    def wrapped(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.BaseNamedTuple):
            fields = zip(kind.fields, kind, cgutils.unpack_tuple(builder, value), strict=True)
            return SimpleNamespace(**{name: wrapped(context, builder, *f) for name, *f in fields})
        if isinstance(kind, types.Array):
            return Array(context, builder, kind, value)
        return Index(builder, value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        body(*(wrapped(context, builder, *a) for a in zip(signature.args[0], values, strict=True)))
        return context.get_dummy_value()

    def define(typing_context: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    define.__name__ = define.__qualname__ = body.__name__
    return intrinsic(define)
