"""A device, "standin", that computes on the CPU but has CUDA's rules on mixing devices and on division.

It counts operations, waits for the host and bytes, and can lack a kernel or run out of memory. It says nothing of
real kernels. It uses torch's private hooks, which cannot be undone, so its tests have a process of their own.
"""

import collections
import math
import threading
import weakref
from functools import partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("standin", 0)
aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
BY_RECIPROCAL = {aten.div.Tensor: aten.mul.Tensor, aten.div_.Tensor: aten.mul_.Tensor}
READING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}

counts = collections.Counter()  # of "operations", "waits" and "compilations"
convolutions = []  # (thread, input's shape, whether it is contiguous, cuDNN's precision)
memory = {"now": 0, "peak": 0, "limit": math.inf}
broken = set()  # operations that raise, as a missing kernel would


def reset():
    assert not counts.pop("compilations", 0), "this would need a C compiler on a GPU"
    for record in (counts, convolutions, broken):
        record.clear()
    memory.update(peak=memory["now"], limit=math.inf)


def free(size):
    memory["now"] -= size


def to_device(host):
    storage = host.untyped_storage()
    if not hasattr(storage, "counted"):
        size = storage.nbytes()
        in_backward = torch._C._current_graph_task_id() >= 0  # where raising would abort the process
        if memory["now"] + size > memory["limit"] and not in_backward:
            raise torch.OutOfMemoryError("standin out of memory")
        storage.counted = True
        memory["now"] += size
        memory["peak"] = max(memory["peak"], memory["now"])
        weakref.finalize(storage, free, size)
    tensor = torch.Tensor._make_wrapper_subclass(
        StandIn, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
    )
    tensor.untyped_storage().host = storage  # on the storage, so that `.data =` carries it along
    return tensor


def to_host(t):
    return torch.empty(0, dtype=t.dtype).set_(t.untyped_storage().host, t.storage_offset(), t.shape, t.stride())


def on_device(x):
    return isinstance(x, torch.Tensor) and x.device == DEVICE


def count_waits(op, args, kwargs, tensors, target):
    """Raises where CUDA would refuse to mix devices."""
    strays = [x for x in tensors if not on_device(x) and x.ndim]
    if op in (aten.copy_.default, aten._to_copy.default):
        return bool(strays) or target.type == "cpu"
    if op in INDEXING:  # indices may be on the CPU, and a mask's size must come to the host
        if on_device(args[0]) and not any(not on_device(x) and x.ndim for x in args[2:3]):
            return sum(i is not None and (i.dtype == torch.bool or not on_device(i)) for i in args[1])
    elif not strays and not (op._schema.is_mutable and "out" not in kwargs and not on_device(tensors[0])):
        return op in READING
    raise RuntimeError(f"{op}: expected all tensors to be on the same device")


def each(change, value):
    """An operation's arguments and results nest in lists and tuples alone."""
    return type(value)([each(change, part) for part in value]) if isinstance(value, list | tuple) else change(value)


def run(op, *args, **kwargs):
    if op in broken:
        raise NotImplementedError(f"{op} has no kernel on standin")
    if op is aten.bmm.default and args[0].shape[2] == 1:  # torch's CUDA compiles a Triton kernel for an outer product
        counts["compilations"] += 1
    if op in BY_RECIPROCAL and not on_device(args[1]):  # CUDA divides by a number so: 126 of the 256 levels differ
        op, args = BY_RECIPROCAL[op], (args[0], float(1 / torch.as_tensor(args[1], dtype=torch.float32)))
    tensors = []
    each(lambda x: isinstance(x, torch.Tensor) and tensors.append(x), (*args, *kwargs.values()))
    target = kwargs.get("device") or DEVICE
    counts["waits"] += count_waits(op, args, kwargs, tensors, target)
    counts["operations"] += not op.is_view and "empty" not in op.__name__ and op is not aten._unsafe_view.default
    if op is aten.convolution.default:
        precision = torch.backends.cudnn.conv.fp32_precision
        convolutions.append((threading.current_thread(), args[0].shape, args[0].is_contiguous(), precision))
    originals = {}

    def down(x):
        if on_device(x):
            host = to_host(x)
            originals[id(host)] = x, host
            return host
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def up(x):
        if not isinstance(x, torch.Tensor) or target.type == "cpu" or any(x is t for t in tensors):
            return x
        return originals[id(x)][0] if id(x) in originals and op._schema.is_mutable else to_device(x)

    return each(up, op(*each(down, args), **{name: each(down, x) for name, x in kwargs.items()}))


class StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **(kwargs or {}))

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.linspace.default):
    library.impl(factory, partial(run, factory), "PrivateUse1")
library.impl("_copy_from", lambda source, to, _=False: run(aten.copy_.default, to, source), "PrivateUse1")


def in_bfloat16(op, *args, **kwargs):
    def cast(x):
        return x.bfloat16() if isinstance(x, torch.Tensor) else x

    with torch.autocast("standin", enabled=False):
        return op(*map(cast, args), **kwargs)


for product in (aten.linear.default, aten.conv2d.default):
    library.impl(product, partial(in_bfloat16, product), "AutocastPrivateUse1")
autocast = torch.library.Library("_", "IMPL")
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # the other operations are not cast
