"""Python operators for LLVM values. An operation emits an instruction; nothing is computed until the kernel runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from llvmlite import ir

INT8, INT16, INT32, INT64 = (ir.IntType(bit_count) for bit_count in (8, 16, 32, 64))
FLOAT16, FLOAT32 = ir.HalfType(), ir.FloatType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

type Operand = Value | float


def call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Value) -> Value:
    """Call `llvm.<name>`. The name of an overloaded intrinsic must include its type suffix."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(f"llvm.{name}") or ir.Function(builder.module, function_type, f"llvm.{name}")
    return Value(builder, builder.call(function, [argument.llvm_value for argument in arguments]))


@dataclass(frozen=True, eq=False)
class Value:
    """A signed integer, a float, or a vector of either. A scalar right operand is broadcast to the left's type."""

    builder: Any
    llvm_value: Any

    @property
    def type(self) -> Any:
        return self.llvm_value.type

    @property
    def lane_count(self) -> int:
        return int(self.type.count)

    def __add__(self, other: Operand) -> Value:
        return self._apply_binary("fadd" if self._is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply_binary("fsub" if self._is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply_binary("fmul" if self._is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply_binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide integers, which must not be negative."""
        return self._apply_binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._apply_binary("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply_binary("and_", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._apply_binary("shl", other)

    def __lt__(self, other: Operand) -> Value:
        return self._apply_comparison("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._apply_comparison(">", other)

    def is_equal(self, other: Operand) -> Value:
        return self._apply_comparison("==", other)

    def coerce_operand(self, other: Operand) -> Value:
        """Convert `other` to this value's type: a Python number to a constant, and a scalar to a vector."""
        is_vector = isinstance(self.type, ir.VectorType)
        if not isinstance(other, Value):
            return Value(self.builder, ir.Constant(self.type, [other] * self.lane_count if is_vector else other))
        return other.broadcast(self.lane_count) if is_vector and other.type != self.type else other

    def broadcast(self, lane_count: int) -> Value:
        vector = self.builder.insert_element(ir.VectorType(self.type, 1)(ir.Undefined), self.llvm_value, INT32(0))
        return Value(self.builder, vector).shuffle([0] * lane_count)

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """Select lanes from this vector, followed by `other`."""
        mask = list(indices)
        mask_constant = ir.Constant(ir.VectorType(INT32, len(mask)), mask)
        shuffled = self.builder.shuffle_vector(self.llvm_value, (other or self).llvm_value, mask_constant)
        return Value(self.builder, shuffled)

    def get_lane(self, index: int) -> Value:
        return Value(self.builder, self.builder.extract_element(self.llvm_value, INT32(index)))

    def convert_lanes(self, instruction: str, element_type: Any) -> Value:
        """Convert each lane with an LLVM cast instruction, such as `sitofp` or `bitcast`."""
        target_type = element_type
        if isinstance(self.type, ir.VectorType):
            target_type = ir.VectorType(element_type, self.lane_count)
        return Value(self.builder, getattr(self.builder, instruction)(self.llvm_value, target_type))

    def reinterpret_as(self, target_type: Any) -> Value:
        return Value(self.builder, self.builder.bitcast(self.llvm_value, target_type))

    def replace_where(self, condition: Value, other: Operand) -> Value:
        selected = self.builder.select(condition.llvm_value, self.coerce_operand(other).llvm_value, self.llvm_value)
        return Value(self.builder, selected)

    def clamp_min(self, other: Operand) -> Value:
        """Return the greater operand. A NaN in this value is kept."""
        return self.replace_where(self < other, other)

    def clamp_max(self, other: Operand) -> Value:
        return self.replace_where(self > other, other)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self.apply_intrinsic("fma", factor, addend)

    def apply_intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call an elementwise float32 intrinsic, such as `sqrt`."""
        suffix = f"v{self.lane_count}f32" if isinstance(self.type, ir.VectorType) else "f32"
        return call_intrinsic(self.builder, f"{name}.{suffix}", self.type, self, *map(self.coerce_operand, operands))

    @property
    def _is_float(self) -> bool:
        return bool(getattr(self.type, "element", self.type) == FLOAT32)

    def _apply_binary(self, instruction: str, other: Operand) -> Value:
        return Value(
            self.builder, getattr(self.builder, instruction)(self.llvm_value, self.coerce_operand(other).llvm_value)
        )

    def _apply_comparison(self, operator: str, other: Operand) -> Value:
        compare = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return Value(self.builder, compare(operator, self.llvm_value, self.coerce_operand(other).llvm_value))


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an array. Offsets count elements, and are not bounds-checked."""

    element_type: ClassVar[Any]
    dtype: ClassVar[str]  # of the NumPy arrays that a kernel accepts for a parameter of this class

    address: Value

    def __add__(self, offset: Value | int) -> Self:
        builder = self.address.builder
        index = offset.llvm_value if isinstance(offset, Value) else INT64(offset)
        return type(self)(Value(builder, builder.gep(self.address.llvm_value, [index], source_etype=self.element_type)))

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def load(self, lane_count: int | None = None) -> Value:
        """Load a vector of `lane_count` consecutive elements, or a scalar."""
        value_type = ir.VectorType(self.element_type, lane_count) if lane_count else self.element_type
        builder = self.address.builder
        return Value(builder, builder.load(self.address.llvm_value, typ=value_type, align=1))

    def store(self, value: Value) -> None:
        value.builder.store(value.llvm_value, self.address.llvm_value, align=1)


class Int8Pointer(Pointer):
    element_type, dtype = INT8, "int8"


class Int32Pointer(Pointer):
    element_type, dtype = INT32, "int32"


class Int64Pointer(Pointer):
    element_type, dtype = INT64, "int64"


class Float16Pointer(Pointer):
    element_type, dtype = FLOAT16, "float16"


class Float32Pointer(Pointer):
    element_type, dtype = FLOAT32, "float32"
