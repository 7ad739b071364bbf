"""Compiles LLVM IR to machine code for this CPU."""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch

_BASE_FEATURES = frozenset({"avx2", "fma", "f16c"})
# The optional features that the kernels use, by LLVM's names, fastest first.
_FEATURE_LEVELS = {
    "amx": {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni", "amx-tile", "amx-int8"},
    "avx512-vnni": {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"},
    "avx512": {"avx512f", "avx512bw", "avx512vl", "avx512dq"},
    "avx2-vnni": {"avxvnni"},
    "avx2": set(),
}
_compilation_lock = threading.Lock()


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: frozenset[str]

    @property
    def lane_count(self) -> int:
        """The number of 32-bit lanes in a vector register."""
        return 16 if "avx512f" in self.features else 8


@dataclass(frozen=True)
class CompiledFunction:
    address: int
    engine: Any  # owns the code at `address`


@cache
def get_instruction_sets() -> tuple[InstructionSet, ...]:
    """Return the instruction sets that this CPU can run, fastest first; none without AVX2."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return ()
    host_features = {name for name, is_enabled in llvm.get_host_cpu_features().items() if is_enabled}
    if "amx-tile" in host_features and not torch.cpu._init_amx():  # Linux grants AMX to a process on request.
        host_features.remove("amx-tile")
    candidates = (InstructionSet(name, _BASE_FEATURES | features) for name, features in _FEATURE_LEVELS.items())
    return tuple(candidate for candidate in candidates if candidate.features <= host_features)


def compile_function(module_ir: str, name: str, instruction_set: InstructionSet) -> CompiledFunction:
    """Compile the function `name`. Floating-point operations are never reordered or fused."""
    with _compilation_lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = ",".join(f"+{feature}" for feature in sorted(instruction_set.features))
        machine = llvm.Target.from_default_triple().create_target_machine("x86-64-v3", features, opt=2, jit=True)
        module = llvm.parse_assembly(module_ir)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The kernels are vectorized and unrolled by hand, so they need only these passes.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return CompiledFunction(engine.get_function_address(name), engine)
