"""A stand-in for Apple's GPU. Tensors stay on the CPU, and a mark on their storage says that they have "moved"."""

import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

APPLE, CPU = torch.device("mps", 0), torch.device("cpu")
ROOT = Path(__file__).parents[2]
NO_KERNEL = {"ctc_loss", "linalg_eigh", "linalg_eigvalsh"}
# These take tensors from both devices, and their result, if any, is where the first one is.
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "reshape_as", "expand_as", "backward"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def on_apple(tensor):
    return hasattr(tensor.untyped_storage(), "on_apple")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class PretendApple(TorchFunctionMode):
    """Notes in `faults` what would raise there, or silently go wrong, with the line of this project that did it."""

    def __init__(self):
        super().__init__()
        self.faults, self.operations = set(), 0

    def fault(self, text):
        ours = [one for one in traceback.extract_stack() if one.filename.startswith(str(ROOT))]
        last = next(one for one in reversed(ours) if one.filename != __file__ and "site-packages" not in one.filename)
        self.faults.add(f"{text} at {Path(last.filename).relative_to(ROOT)}:{last.lineno}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu", "is_mps") and on_apple(args[0]):
            return {"device": APPLE, "is_cpu": False, "is_mps": True}[func.__self__.__name__]
        if func in (Tensor.to, Tensor.cpu, Tensor.type_as):
            return self.move(args[0], *((CPU,) if func is Tensor.cpu else args[1:]), **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if kwargs.get("device") is not None and not name.startswith("_parse"):  # a factory
            there = torch.device(kwargs["device"]).type == "mps"
            if there and kwargs.get("generator") is not None:
                self.fault("a CPU generator for the GPU")
            result = func(*args, **kwargs | ({"device": CPU} if there else {}))
            if any(result is one and on_apple(one) != there for one in tensors):
                result = result.clone()
            return self.placed(result) if there else result
        if not any(map(on_apple, tensors)):
            return func(*args, **kwargs)
        self.check(name, tensors, kwargs)
        stays_here = [one for one in tensors if not on_apple(one)]
        result = func(*args, **kwargs)
        for one in tensors_in([result]) if name not in MAY_MIX or on_apple(tensors[0]) else ():
            if not any(one is given for given in stays_here):
                self.placed(one)
        return result

    def check(self, name, tensors, kwargs):
        self.operations += 1
        if name in NO_KERNEL:
            self.fault(f"no kernel for {name}")
        if name in ("numpy", "__array__"):
            self.fault("NumPy reads the GPU")
        if name == "_fused_adamw_" and kwargs.get("found_inf") is not None:
            self.fault("fused AdamW ignores found_inf")
        in_place = name.endswith("_") and not name.endswith("__")
        if name in INDEXING:  # indices may be on the CPU, but not values
            mixed = not on_apple(tensors[0]) or (name == "__setitem__" and self.is_cpu_values(tensors[-1]))
        else:  # a number on the CPU goes with anything, unless it is to hold the result
            mixed = any(one.ndim and not on_apple(one) for one in tensors) or (in_place and not on_apple(tensors[0]))
        if mixed and name not in MAY_MIX:
            self.fault(f"mixed devices in {name}")

    @staticmethod
    def is_cpu_values(tensor):
        return tensor.ndim and tensor.is_floating_point() and not on_apple(tensor)

    def move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (APPLE if on_apple(args[0]) else CPU, args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        there = on_apple(tensor) if device is None else device.type == "mps"
        crosses = there != on_apple(tensor)
        if crosses and dtype not in (None, tensor.dtype):
            self.fault("device and dtype in one call")
        if crosses and non_blocking:
            self.fault("non_blocking")
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self.placed(result) if there else result

    def placed(self, tensor):
        if tensor.dtype in (torch.float64, torch.complex128):
            self.fault("float64 on the GPU")
        tensor.untyped_storage().on_apple = True
        return tensor
