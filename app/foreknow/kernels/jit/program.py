"""Runs a sequence of kernels in one parallel region of torch's thread pool, without the GIL.

Each kernel call is a stage, which is divided into tasks. A thread claims the next task once the tasks of all earlier
stages are complete. There is no barrier for all threads, so one that is descheduled between tasks delays nothing.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray

from foreknow.kernels.jit.builder import FunctionBuilder, Variable
from foreknow.kernels.jit.compiler import CompiledFunction, InstructionSet, compile_function, get_instruction_sets
from foreknow.kernels.jit.values import INT64, POINTER, VOID, Int64Pointer, Pointer, Value

type Argument = NDArray[Any] | int

_STAGE_WORD_COUNT = 16  # the kernel's address, then its arguments
_KERNEL_PARAMETER_TYPES = (POINTER, INT64, INT64, INT64, INT64)  # as unpacked in `KernelBuilder`
# Indices into the words that the threads share. Each counter has its own cache line.
_STAGES, _STAGE_COUNT, _TASK_COUNT, _ROW_COUNT = range(4)
_COUNTER_INDICES = 16, 32  # of the claimed and of the completed tasks
_CONTROL_WORD_COUNT = 48
_MAX_TASKS_PER_THREAD = 16
_SPINS_PER_YIELD = 512
_YIELD_FUNCTION_NAME = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_TORCH_LIBRARY_NAME = "torch_cpu.dll" if sys.platform == "win32" else "libtorch_cpu.so"


class KernelBuilder(FunctionBuilder):
    """Emits one task of a kernel.

    Attributes:
        row_count: The number of tokens in the batch.
        thread_index: Unique among the running tasks, and below the program's `thread_count`.
    """

    def __init__(self, instruction_set: InstructionSet) -> None:
        super().__init__("kernel", _KERNEL_PARAMETER_TYPES)
        self.instruction_set = instruction_set
        self._arguments, self._task_index, self._task_count, self.row_count, self.thread_index = self.parameters

    def load_argument(self, index: int, parameter_class: type) -> Value | Pointer:
        word = Int64Pointer(self._arguments)[index]
        return (
            parameter_class(word.convert_lanes("inttoptr", POINTER)) if issubclass(parameter_class, Pointer) else word
        )

    def emit_parallel_range(self, stop: Value) -> Iterator[Value]:
        """Emit a loop over this task's share of `range(stop)`."""
        start = stop * self._task_index // self._task_count
        return self.emit_range(start, stop * (self._task_index + 1) // self._task_count)


@dataclass(frozen=True)
class Stage:
    """A kernel and its arguments.

    Attributes:
        emit_kernel: Takes a `KernelBuilder`, then a `Pointer` or an int64 `Value` for each of `arguments`, as its
            annotations declare, then `constants` as keywords.
        constants: The kernel is compiled once for each combination of these.
    """

    emit_kernel: Callable[..., None]
    arguments: Sequence[Argument]
    constants: tuple[tuple[str, Hashable], ...] = ()


class Program:
    """Stages that are bound to their arrays, and can be run repeatedly. Not thread-safe."""

    def __init__(self, stages: Sequence[Stage], instruction_set: InstructionSet | None = None) -> None:
        instruction_set = instruction_set or get_instruction_sets()[0]
        # The table has only addresses, so these references keep the arrays and the code alive. The caches don't
        # suffice: when two threads compile the same function, one result replaces the other.
        self._stages = stages
        self._kernels = [_compile_kernel(stage.emit_kernel, stage.constants, instruction_set) for stage in stages]
        self._worker = _compile_worker(instruction_set)
        self._table = np.zeros((len(stages), _STAGE_WORD_COUNT), np.int64)
        for words, stage, kernel in zip(self._table, stages, self._kernels, strict=True):
            parameters = zip(_get_parameter_classes(stage.emit_kernel), stage.arguments, strict=True)
            words[: 1 + len(stage.arguments)] = [kernel.address, *(_encode_argument(*each) for each in parameters)]

    def run_stages(self, row_count: int, thread_count: int, start: int = 0, stop: int | None = None) -> None:
        """Run `stages[start:stop]` on the first `row_count` rows, which the arrays must have."""
        table = self._table[start:stop]
        control = (ctypes.c_int64 * _CONTROL_WORD_COUNT)()
        control[_STAGES], control[_STAGE_COUNT], control[_ROW_COUNT] = table.ctypes.data, len(table), row_count
        # Few rows are bound by memory bandwidth, which long sequential reads use best. Small tasks balance the load.
        control[_TASK_COUNT] = thread_count * min(1 + row_count // 4, _MAX_TASKS_PER_THREAD)
        if error_code := _load_parallel_for()(0, thread_count, 1, self._worker.address, control):
            raise RuntimeError(f"torch_parallel_for failed with code {error_code}")


def _encode_argument(parameter_class: type, argument: Argument) -> int:
    if isinstance(argument, int) and parameter_class is Value:
        return argument
    is_array = isinstance(argument, np.ndarray) and argument.flags.c_contiguous
    if not (is_array and issubclass(parameter_class, Pointer) and np.asarray(argument).dtype == parameter_class.dtype):
        raise TypeError(f"Can't pass {argument!r} as a {parameter_class.__name__}; arrays must be contiguous")
    return int(np.asarray(argument).ctypes.data)


@cache
def _get_parameter_classes(emit_kernel: Callable[..., None]) -> list[type]:
    _, *parameters = inspect.signature(emit_kernel, eval_str=True).parameters.values()
    return [parameter.annotation for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


@cache
def _compile_kernel(
    emit_kernel: Callable[..., None], constants: tuple[tuple[str, Hashable], ...], instruction_set: InstructionSet
) -> CompiledFunction:
    kernel = KernelBuilder(instruction_set)
    arguments = [kernel.load_argument(*parameter) for parameter in enumerate(_get_parameter_classes(emit_kernel))]
    emit_kernel(kernel, *arguments, **dict(constants))
    return compile_function(kernel.finish_module(), "kernel", instruction_set)


@cache
def _compile_worker(instruction_set: InstructionSet) -> CompiledFunction:
    """Compile the callback of `torch_parallel_for`, which runs tasks until none is left."""
    worker = FunctionBuilder("worker", (INT64, INT64, POINTER))
    builder = worker.builder
    thread_index, _, control_address = worker.parameters
    control = Int64Pointer(control_address)
    stages, task_count = Int64Pointer(control[_STAGES].convert_lanes("inttoptr", POINTER)), control[_TASK_COUNT]
    claimed_address, completed_address = ((control + index).address.llvm_value for index in _COUNTER_INDICES)
    yield_thread = ir.Function(worker.module, ir.FunctionType(VOID, ()), _YIELD_FUNCTION_NAME)
    task, spin_count = Variable(task_count.coerce_operand(0)), Variable(task_count.coerce_operand(0))
    with worker.emit_while(lambda: task.value < control[_STAGE_COUNT] * task_count):
        stage_index = task.value // task_count
        completed_count = Value(builder, builder.load_atomic(completed_address, "acquire", 8, typ=INT64))
        with worker.emit_if(completed_count + 1 > stage_index * task_count):
            exchange = builder.cmpxchg(
                claimed_address, task.value.llvm_value, (task.value + 1).llvm_value, "acq_rel", "acquire"
            )
            with worker.emit_if(Value(builder, builder.extract_value(exchange, 1))):
                stage = stages + stage_index * _STAGE_WORD_COUNT
                kernel = stage[0].convert_lanes("inttoptr", ir.FunctionType(VOID, _KERNEL_PARAMETER_TYPES).as_pointer())
                arguments = (stage + 1).address, task.value % task_count, task_count, control[_ROW_COUNT], thread_index
                builder.call(kernel.llvm_value, [argument.llvm_value for argument in arguments])
                builder.atomic_rmw("add", completed_address, INT64(1), "release")
                spin_count.value = task_count.coerce_operand(0)
        worker.call_intrinsic("x86.sse2.pause")
        spin_count.value += 1
        with worker.emit_if((spin_count.value % _SPINS_PER_YIELD).is_equal(0)):
            builder.call(yield_thread, ())  # The awaited thread may need this core.
        task.value = Value(builder, builder.load_atomic(claimed_address, "monotonic", 8, typ=INT64))
    return compile_function(worker.finish_module(), "worker", instruction_set)


@cache
def _load_parallel_for() -> Callable[..., int]:
    """Load `torch_parallel_for` of torch's stable C ABI. A second thread pool would compete with torch's."""
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY_NAME)).torch_parallel_for
    function.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
    return function
