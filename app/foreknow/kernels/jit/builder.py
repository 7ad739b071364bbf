"""Control flow, local variables and vector math for the body of an LLVM function."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from foreknow.kernels.jit.values import FLOAT32, INT32, INT64, POINTER, VOID, Operand, Pointer, Value, call_intrinsic

_EXP_LIMIT = 87.0  # exp(x) is a normal float32 for |x| below this
_EXP_DEGREE = 6


class Variable:
    """A mutable local, which the optimizer keeps in a register."""

    def __init__(self, initial_value: Value) -> None:
        self._builder = initial_value.builder
        with self._builder.goto_entry_block():
            self._address = self._builder.alloca(initial_value.type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._address))

    @value.setter
    def value(self, new_value: Value) -> None:
        self._builder.store(new_value.llvm_value, self._address)


class FunctionBuilder:
    """Emits a void function, which is the only one of its module."""

    def __init__(self, name: str, parameter_types: Sequence[Any]) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(VOID, parameter_types), name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.parameters = [Value(self.builder, argument) for argument in function.args]
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def finish_module(self) -> str:
        """End the function, and return the module's IR."""
        self.builder.ret_void()
        return str(self.module)

    def create_constant(self, value_type: Any, values: float | Sequence[float]) -> Value:
        """Create a scalar, or from a sequence a vector, with elements of `value_type`."""
        if isinstance(values, Sequence):
            return Value(self.builder, ir.Constant(ir.VectorType(value_type, len(values)), list(values)))
        return Value(self.builder, value_type(values))

    def allocate_array[P: Pointer](self, pointer_class: type[P], length: Value | int) -> P:
        """Allocate uninitialized stack memory. It is freed on return, so this must not be called in a loop."""
        size = length.llvm_value if isinstance(length, Value) else length
        address = self.builder.alloca(pointer_class.element_type, size)
        address.align, address.type = 64, POINTER
        return pointer_class(Value(self.builder, address))

    def call_intrinsic(self, name: str, *arguments: Value, return_type: Any = VOID) -> Value:
        return call_intrinsic(self.builder, name, return_type, *arguments)

    def prefetch_line(self, pointer: Pointer) -> None:
        """Start loading a cache line. An invalid address has no effect."""
        is_write, locality, is_data = (self.create_constant(INT32, value) for value in (0, 3, 1))
        self.call_intrinsic("prefetch.p0", pointer.address, is_write, locality, is_data)

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.llvm_value):
            yield

    @contextmanager
    def emit_while(self, emit_condition: Callable[[], Value]) -> Iterator[None]:
        header, body, exit_block = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(header)
        self.builder.position_at_end(header)
        self.builder.cbranch(emit_condition().llvm_value, body, exit_block)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(header)
        self.builder.position_at_end(exit_block)

    def emit_range(self, start: Value | int, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Emit a loop. The Python loop over the result runs once, and emits the body."""
        index = Variable(start if isinstance(start, Value) else self.create_constant(INT64, start))
        with self.emit_while(lambda: index.value < stop):
            yield index.value
            index.value += step


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value], result_lane_count: int = 1) -> Value:
    """Combine the halves of `vector` until `result_lane_count` lanes are left."""
    while (half := vector.lane_count // 2) >= result_lane_count:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def compute_inverse_rms(squares: Value, element_count: Operand, epsilon: float) -> Value:
    """Compute RMSNorm's scalar factor from a vector of partial sums of squares."""
    mean_square = reduce_lanes(squares, Value.__add__).get_lane(0) / element_count
    return mean_square.coerce_operand(1) / (mean_square + epsilon).apply_intrinsic("sqrt")


def compute_exp(exponents: Value) -> Value:
    """Compute the exponential to a relative error of 1e-6. The input is clamped to `_EXP_LIMIT`."""
    exponents = exponents.clamp_min(-_EXP_LIMIT).clamp_max(_EXP_LIMIT)
    powers = (exponents * math.log2(math.e)).apply_intrinsic("roundeven")
    remainders = powers.multiply_add(-math.log(2), exponents)
    series = exponents.coerce_operand(1 / math.factorial(_EXP_DEGREE))
    for degree in reversed(range(_EXP_DEGREE)):
        series = series.multiply_add(remainders, 1 / math.factorial(degree))
    return series * ((round_to_int32(powers) + 127) << 23).convert_lanes("bitcast", FLOAT32)


def round_to_int32(values: Value) -> Value:
    """Round values below 2**22 in magnitude. Unlike `fptosi`, the result is defined for NaN."""
    magic_number = values.coerce_operand(1.5 * 2**23)  # The sum's mantissa holds the rounded value.
    return (values + magic_number).convert_lanes("bitcast", INT32) - magic_number.convert_lanes("bitcast", INT32)
