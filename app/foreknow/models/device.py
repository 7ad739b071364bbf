"""Resolves the device and dtype, and configures kernels and weight layouts for them."""

import platform
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from foreknow.config import DType
from foreknow.errors import InvalidRequestError
from foreknow.models.checkpoint import SINGLE_DEVICE_ADVICE
from foreknow.models.quantization import supports_int8

# The dtype passed to `from_pretrained`. An int8 model is quantized after loading.
LOAD_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": torch.bfloat16}

_DEVICE_MAP_NAMES = ("balanced", "balanced_low_0", "sequential")  # values of transformers' `device_map`
_DEFAULT_CACHE_MB = 1024
# The prefix cache adds half of the budget, and the pool grows by a quarter at a time. That makes at most 75% of the
# free memory, and leaves the rest for activations and for the prompts that are only scored.
_CUDA_CACHE_FRACTION = 0.4


def resolve_device(name: str) -> torch.device:
    """Resolve `name` to an available device, or raise `InvalidRequestError`. `auto` tries CUDA, MPS, then the CPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available_names = []
    for device_type, device_count in device_counts.items():
        if device_count:
            available_names += [device_type, *(f"{device_type}:{index}" for index in range(device_count))]
    if name == "auto":
        return torch.device(available_names[0])
    if "," in name or name in _DEVICE_MAP_NAMES:
        raise InvalidRequestError(f"device {name!r} is a device map. {SINGLE_DEVICE_ADVICE}", "device")
    if name not in available_names:
        raise InvalidRequestError(f"device {name!r} is not available; use auto, {', '.join(available_names)}", "device")
    return torch.device(name)


def resolve_dtype(name: DType, device: torch.device) -> DType:
    """Validate `name` for `device`, and resolve `auto` to bf16 or fp32.

    `auto` requires native bf16 support, because emulated bf16 is several times slower than fp32. fp16 is not offered,
    because some models overflow it.
    """
    if name == "int8" and not supports_int8(device):
        raise InvalidRequestError("dtype int8 requires an x86 CPU with AVX2; use auto, bf16 or fp32", "dtype")
    if name in LOAD_DTYPES:
        return name
    if name != "auto":
        raise InvalidRequestError(f"dtype must be auto, bf16, fp32 or int8, not {name!r}", "dtype")
    return "bf16" if _has_native_bf16(device) else "fp32"


def is_onednn_supported(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's x86 kernels are available for `dtype`, which is fp32 or bf16."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def get_default_cache_mb(device: torch.device) -> int:
    """Return the KV cache budget in MiB for a model that is already loaded on `device`."""
    if device.type != "cuda":
        return _DEFAULT_CACHE_MB
    torch.cuda.empty_cache()  # The driver counts the allocator's unused blocks as used.
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, int(free_bytes * _CUDA_CACHE_FRACTION) // 2**20)


def select_cuda_kernels(model: PreTrainedModel) -> None:
    """Select kernels whose summation order doesn't depend on the batch. The torch settings are process-wide."""
    # cuDNN attention builds an execution plan for each input shape, and most steps have a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # For few rows, cuBLAS splits each dot product into partial sums (split-K). Only cuBLASLt can disable that, and
    # some builds ignore the request for cuBLASLt.
    if torch.backends.cuda.preferred_blas_library("cublaslt") == torch._C._BlasBackend.Cublaslt:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    if model.config.get_text_config()._experts_implementation == "auto":  # selects a kernel by token count
        model.set_experts_implementation("grouped_mm")


def pack_weights(model: nn.Module) -> None:
    """Prepack CPU linear weights in oneDNN's blocked layout, which oneDNN would otherwise rebuild for each matmul."""
    for module in model.modules():
        if type(module) is not nn.Linear or "forward" in vars(module):  # e.g. a quantized layer
            continue
        if module.weight.is_cpu and is_onednn_supported(module.weight.dtype):
            packed_weight = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), 64)
            module.weight = nn.Parameter(packed_weight, requires_grad=False)
            module.forward = partial(_forward_packed_linear, module)  # type: ignore[method-assign]
    # The other parameters are views of the memory-mapped checkpoint, and would keep the whole mapping resident.
    for parameter in model.parameters():
        if parameter.is_cpu and not parameter.is_mkldnn:
            parameter.data = parameter.data.clone()


def unpack_weights(model: nn.Module) -> None:
    """Undo `pack_weights`."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_mkldnn:
            module.weight = nn.Parameter(module.weight.to_dense(), requires_grad=False)
            del module.forward


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    has_bf16_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(has_bf16_instructions) and is_onednn_supported(torch.bfloat16)


def _forward_packed_linear(linear: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, linear.weight, linear.bias, "none", [], "")
    return output
