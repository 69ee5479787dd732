"""A pretend CUDA device. Tensors stay on the CPU, with a mark on their storage, and mixing the two raises.

It says nothing about kernels, 16 bits, streams, NCCL or memory.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
MAY_MIX = {aten.copy_, aten._foreach_copy_, aten.set_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def storage(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def tensors_in(*values):
    with torch._C.DisableTorchFunction():
        return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]


def is_marked(tensor):
    return getattr(storage(tensor), "on_cuda", False)


def mark_new(result, inputs):
    known = {storage(one)._cdata for one in inputs}
    for tensor in tensors_in(result):
        if storage(tensor)._cdata not in known:
            storage(tensor).on_cuda = True


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = tensors_in(args, kwargs)
        result = func(*args, **kwargs or {})
        if any(map(is_marked, inputs)):
            self.count += 1
            others = tensors_in(args[0], args[2:]) if func.overloadpacket in INDEXING else inputs
            # Autograd makes unmarked tensors of its own.
            if func.overloadpacket not in MAY_MIX and torch._C._current_graph_task_id() < 0:
                if any(one.ndim and one.numel() and not is_marked(one) for one in others):
                    raise RuntimeError(f"{func} got tensors on two devices")
            mark_new(result, inputs)
        return result


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, inputs = dict(kwargs or {}), tensors_in(args, kwargs)
        name, marked = getattr(func, "__name__", ""), any(map(is_marked, inputs))
        if name == "__get__" and marked:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return (
                answers[func.__self__.__name__]
                if getattr(func.__self__, "__name__", "") in answers
                else func(*args)
            )
        if name in ("numpy", "__array__") and marked:
            raise TypeError("can't convert a cuda tensor to numpy")
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        target = {"cuda": CUDA, "cpu": "cpu"}.get(name, kwargs.get("device"))
        if name in ("cuda", "pin_memory"):
            func, args, kwargs = Tensor.cpu, args[:1], {}
        elif name in ("to", "type_as") and args[1:] and isinstance(args[1], Tensor):
            target = CUDA if is_marked(args[1]) else "cpu"
        elif name == "to" and args[1:] and isinstance(args[1], str | torch.device):
            target = args[1]
            args = (args[0], "cpu" if torch.device(target).type == "cuda" else target, *args[2:])
        to_cuda = marked if target is None else torch.device(target).type == "cuda"
        if to_cuda and kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)
        if target is not None and tensors_in(result):
            if is_marked(result) != to_cuda or (to_cuda and not inputs):
                result = result.clone() if result.grad_fn or not result.requires_grad or inputs else result
                storage(result).on_cuda = to_cuda
        elif marked:
            mark_new(result, inputs)
        return result


def backward(self, *args, original=Tensor.backward, **kwargs):
    """Gradients lie where their parameters do, also those that autograd made from nothing."""
    leaves, seen, nodes = [], set(), [self.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [one for one, _ in node.next_functions]
    original(self, *args, **kwargs)
    for leaf in leaves:
        if leaf.grad is not None:
            storage(leaf.grad).on_cuda = is_marked(leaf)


@contextmanager
def emulated_cuda():
    """Within the block there is one CUDA device. Yields what counts the operators that ran on it."""
    answers = {"device_count": 1, "current_device": 0, "get_device_name": "pretend", "is_bf16_supported": True}
    answers |= {"mem_get_info": (2**36, 2**36), "max_memory_allocated": 0, "is_current_stream_capturing": False}
    answers |= {"get_device_properties": SimpleNamespace(name="pretend", total_memory=2**36)}
    answers |= dict.fromkeys(["set_device", "synchronize", "manual_seed", "reset_peak_memory_stats"])
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=answer))
        stack.enter_context(mock.patch.object(Tensor, "backward", backward))
        stack.enter_context(mock.patch("researchkit.motion.model.sampling.CudaGraph", lambda work, *_: work))
        stack.enter_context(Functions())
        yield stack.enter_context(Operators())
