"""A device that exists only in Python. It counts operations, and like MPS it has no float64."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # any device but the CPU that needs no driver

aten = torch.ops.aten
_READS_VALUES = {aten.nonzero.default, aten._local_scalar_dense.default, aten.equal.default}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, content.shape, dtype=content.dtype, device=DEVICE, **layout
        )
        tensor.content = content
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was sent to the device outside FakeDevice")


class FakeDevice(TorchDispatchMode):
    """`operations` includes views, and `synchronizations` copies in both directions."""

    def __init__(self):
        super().__init__()
        self.operations, self.synchronizations, self.items_to_host = [], 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        reads = any(isinstance(each, OnDevice) for each in tree_leaves((args, kwargs)))
        target = kwargs.get("device")
        writes = reads if target is None else target == DEVICE
        if not reads and not writes:
            return function(*args, **kwargs)
        assert not kwargs.get("non_blocking")
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.content, (args, kwargs))
        output = function(*args, **kwargs)
        if function is not aten.detach.default:  # autograd's own, for each view of another dtype
            self.operations.append(str(function))
        is_copy = function is aten._to_copy.default and reads != writes
        self.synchronizations += is_copy or function in _READS_VALUES
        if not writes:
            self.items_to_host += output.numel()
            return output
        assert all(getattr(each, "dtype", None) != torch.float64 for each in tree_leaves(output))
        return tree_map_only(torch.Tensor, OnDevice, output)


def on_device(values):
    return tree_map_only(torch.Tensor, OnDevice, values)


def on_cpu(values):
    """Raises unless every tensor is on the device."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.content, values)
