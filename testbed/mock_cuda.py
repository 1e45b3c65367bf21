"""A mock CUDA device, so that the kit and its libraries take their CUDA branches on a host without a GPU.

A tensor that is put on `cuda` gets a marked storage: on the CPU or, for full-size models, on the meta device. Python
code sees it on `cuda:0`, and mixing it with a host tensor raises. `install_device` changes the process irreversibly.
"""

import socket
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.fx.experimental._config
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
TOTAL_BYTES = 81_559 * 2**20
aten = torch.ops.aten
_CROSS_DEVICE_OPERATORS = (aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
state = SimpleNamespace(backing="cpu", live_bytes=0, peak_bytes=0, in_backward=False, triton_launch_count=0)


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "is_mock_cuda", False)


def mark_on_gpu(tensor):
    if not is_on_gpu(tensor):
        storage = tensor.untyped_storage()
        storage.is_mock_cuda = True
        state.live_bytes += storage.nbytes()
        state.peak_bytes = max(state.peak_bytes, state.live_bytes)
        weakref.finalize(storage, _release_bytes, storage.nbytes())
    return tensor


def _release_bytes(byte_count):
    state.live_bytes -= byte_count


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class Propagation(TorchDispatchMode):
    """Mark the outputs of an operator that has a marked input. On the meta device, every value that is read is 0."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
            on_host = [tensor for tensor in inputs if not is_on_gpu(tensor)]
            if len(on_host) == len(inputs):
                return operator(*args, **kwargs or {})
            may_mix = state.in_backward or operator.overloadpacket in _CROSS_DEVICE_OPERATORS
            if not may_mix and any(tensor.dim() and tensor.is_cpu for tensor in on_host):
                raise AssertionError(f"{operator} got tensors on cuda:0 and on the CPU")
            if state.backing == "meta" and operator is aten._local_scalar_dense.default:
                return torch.zeros((), dtype=args[0].dtype).item()
            if operator is aten.histc.default and state.backing == "cpu":  # Only CUDA's takes integers.
                return mark_on_gpu(operator(args[0].float(), *args[1:]).to(args[0].dtype))
            output = operator(*args, **kwargs or {})
            for tensor in tree_leaves(output) if operator.overloadpacket is not aten.copy_ else ():
                if isinstance(tensor, torch.Tensor):
                    mark_on_gpu(tensor)
            return output


class Redirection(TorchFunctionMode):
    """Translate between `cuda:0` and the backing device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        on_gpu = bool(args) and is_on_gpu(args[0])
        if name == "__get__" and on_gpu:
            attributes = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
            if (attribute := getattr(function.__self__, "__name__", None)) in attributes:
                return attributes[attribute]
        if function is torch.Tensor.backward:
            return self._run_backward(args[0])
        if function in (torch.Tensor.to, torch.Tensor.cpu):
            return _move_tensor(args[0], *args[1:] or (("cpu",) if name == "cpu" else ()), **kwargs)
        if function is torch.Tensor.numpy and on_gpu:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if function is torch.Tensor.new_tensor and on_gpu:
            return _move_tensor(torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)), CUDA)
        if _is_cuda(kwargs.get("device")) and function is not torch.device:
            output = function(*args, **kwargs | {"device": state.backing})
            return mark_on_gpu(output) if isinstance(output, torch.Tensor) else output
        if on_gpu and state.backing == "meta" and function in _WITHOUT_VALUES:
            return _WITHOUT_VALUES[function](*args, **kwargs)
        return function(*args, **kwargs)

    def _run_backward(self, loss):
        """Keep this mode active, for the recomputed layers and TRL's own backward function."""
        gradient, state.in_backward = torch.ones_like(loss), True
        with self:
            torch.autograd.graph._engine_run_backward(
                (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
        state.in_backward = False


def _move_tensor(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and is_on_gpu(args[0]):
        device = CUDA
    if device is None or _is_cuda(device) == is_on_gpu(tensor):
        return tensor.to(None if _is_cuda(device) else device, dtype, copy=copy)
    if _is_cuda(device):
        return mark_on_gpu(tensor.to(state.backing, dtype, copy=True))
    host = torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    return host if tensor.is_meta else host.copy_(tensor)


def _attend_without_scores(query, key, value, attn_mask=None, **options):
    """CUDA's memory-efficient kernel. The meta device would take the one that keeps every score."""
    bias = attn_mask if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=options.get("scale"))[0]


_WITHOUT_VALUES = {
    torch.allclose: lambda *_, **__: True,
    torch.Tensor.tolist: lambda tensor: _move_tensor(tensor, "cpu").tolist(),
    torch.nn.functional.scaled_dot_product_attention: _attend_without_scores,
}


class TritonKernel:
    """TRL's kernel for CUDA, computed by its equivalent for other devices."""

    def __init__(self, equivalent):
        self._equivalent = equivalent

    def __getitem__(self, grid):
        return self._launch_kernel

    def _launch_kernel(self, *args, enable_fp_fusion=None, **options):
        state.triton_launch_count += 1
        if state.backing == "cpu":
            self._equivalent(*args, **options)


def block_connections():
    def refuse_connection(*arguments, **_):
        raise OSError(f"outgoing connections are blocked: {arguments[-1]}")

    socket.socket.connect = socket.socket.connect_ex = socket.getaddrinfo = refuse_connection


def install_device(backing):
    """`backing` is cpu or meta."""
    # First, since a library that finds a GPU while it is imported asks the real driver.
    import peft  # noqa: F401
    import trl.trainer.dpo_trainer  # noqa: F401
    from trl.kernels import chunked_logprob

    state.backing = backing
    properties = SimpleNamespace(
        name="Mock H100", uuid="0000", total_memory=TOTAL_BYTES, major=9, minor=0,
        memory_clock_rate=2_619_000, memory_bus_width=5120, multi_processor_count=132, L2_cache_size=50 * 2**20,
    )  # fmt: skip
    constants = {
        "is_available": True, "device_count": 1, "current_device": 0, "set_device": None, "synchronize": None,
        "get_device_capability": (9, 0), "get_device_properties": properties, "get_device_name": properties.name,
        "is_bf16_supported": True, "is_current_stream_capturing": False, "mem_get_info": (TOTAL_BYTES, TOTAL_BYTES),
        "memory_reserved": 0, "memory_allocated": 0, "device": nullcontext(),
    }  # fmt: skip
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.max_memory_reserved = lambda: state.peak_bytes
    torch.cuda.random.get_rng_state = lambda: torch.zeros(16, dtype=torch.uint8)
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    # A forward pass saves tensors inside an operator, where they show their backing device.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"shape": x.shape, "type": x.dtype}
    chunked_logprob._TRITON_AVAILABLE, chunked_logprob._MM_OUT_DTYPE_DEVICES = True, ()
    chunked_logprob.device_ctx = lambda *_: nullcontext()
    chunked_logprob._forward_kernel = TritonKernel(chunked_logprob._forward_tile)
    chunked_logprob._backward_kernel = TritonKernel(chunked_logprob._backward_tile)

    run_thread = threading.Thread.run

    def run_with_modes(thread):
        with Propagation(), Redirection():
            run_thread(thread)

    threading.Thread.run = run_with_modes
    Propagation().__enter__()
    Redirection().__enter__()
    block_connections()
