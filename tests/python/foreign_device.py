"""A double of an accelerator for which weightcast has no kernels, such as an NPU.

`install` makes it torch's PrivateUse1 device, under the name "npu". That cannot be undone, and it
changes what torch takes for the accelerator, so a test that calls it needs a process of its own.

Its tensors are ordinary ones, with storages, views and strides, and ATen's operators work on them.
Their `data_ptr` is an address at which nothing is mapped, so code that reads it crashes. Operators
refuse to mix them with the host's tensors. All work is synchronous, so a missing synchronisation
goes unnoticed. There is no allocator for bare storages, so `copy.deepcopy` crashes too.
"""

import contextlib
import functools
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "npu"

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host's kernels for these touch no data, and so serve any device.
_WITHOUT_DATA = {
    _aten._reshape_alias.default,
    _aten.as_strided.default,
    _aten.is_set_to.default,
    _aten.set_.source_Storage,
    _aten.set_.source_Storage_storage_offset,
    _aten.set_.source_Tensor,
    _aten.unfold.default,
    _aten.view.default,
}
_TAKING_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")

_library = torch.library.Library("_", "IMPL")
_next_address = 1 << 60


@functools.cache
def install():
    """Returns the device."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: contextlib.nullcontext(),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.accelerator.synchronize = module.synchronize  # which a Python backend cannot supply
    _library.fallback(_run, "PrivateUse1")
    return torch.device(NAME, 0)


def release(tensor):
    """Unmaps the memory, as a sleeping allocator does. Any access then raises."""
    tensor.untyped_storage().on_host = None


def map_again(tensor):
    """Maps zeros at the address that `release` unmapped."""
    storage = tensor.untyped_storage()
    storage.on_host = torch.UntypedStorage(storage.nbytes(), device="cpu").fill_(0)


def _is_foreign(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _point(tensor, host):
    """Gives `tensor` a new address, behind which is the memory of `host`."""
    global _next_address
    size = host.untyped_storage().nbytes()
    address, _next_address = _next_address, _next_address + (size // 512 + 1) * 512
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    storage.on_host = host.untyped_storage()
    return _aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def _host_view(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return view.reshape(tensor.shape)
    memory = getattr(tensor.untyped_storage(), "on_host", None)
    if memory is None:
        raise RuntimeError(f"nothing is mapped at {tensor.data_ptr():#x} on the {NAME}")
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run(operator, *args, **kwargs):
    if operator in _WITHOUT_DATA:
        return operator.redispatch(_CPU, *args, **kwargs)
    if operator is _aten._copy_from.default:
        source, target = (_host_view(it) if _is_foreign(it) else it for it in args[:2])
        target.copy_(source)
        return args[1]
    if not operator.name().startswith(_TAKING_HOST_INDICES):
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
                raise RuntimeError(f"{operator} got tensors on both the {NAME} and the host")

    given = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_foreign(value):
            return value
        view = _host_view(value)
        given[id(view)] = value, view
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        tensor, _ = given[id(value)]
        return tensor if tensor.shape == value.shape else _point(tensor, value)

    return tree_map(to_device, operator(*tree_map(to_host, args), **tree_map(to_host, kwargs)))
