"""A stand-in for Apple's GPU. Tensors stay on the CPU, and a mark on their storage says that they have "moved"."""

import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

APPLE = torch.device("mps", 0)
CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]
NO_KERNEL = {"ctc_loss", "linalg_eigh", "linalg_eigvalsh"}
# These take tensors from both devices, and their result, if any, is where the first one is.
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "reshape_as", "expand_as", "backward"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
PROPERTIES_ON_APPLE = {"device": APPLE, "is_cpu": False, "is_mps": True}


def on_apple(tensor):
    return hasattr(tensor.untyped_storage(), "on_apple")


def tensors_in(values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors


def mixes_devices(name, tensors):
    """Whether an operation with some tensor on the device would fail for another that is on the CPU."""
    if name in MAY_MIX:
        return False
    if name in INDEXING:  # indices may be on the CPU, but not values
        last = tensors[-1]
        sets_cpu_values = name == "__setitem__" and last.ndim and last.is_floating_point() and not on_apple(last)
        return sets_cpu_values or not on_apple(tensors[0])
    # A single number on the CPU goes with anything, unless it is to hold the result.
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place and not on_apple(tensors[0]):
        return True
    return any(tensor.ndim and not on_apple(tensor) for tensor in tensors)


class PretendApple(TorchFunctionMode):
    """Notes in `faults` what would raise there, or silently go wrong, with the line of this project that did it."""

    def __init__(self):
        super().__init__()
        self.faults = set()
        self.operations = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__" and func.__self__.__name__ in PROPERTIES_ON_APPLE and on_apple(args[0]):
            return PROPERTIES_ON_APPLE[func.__self__.__name__]
        if func is Tensor.cpu:
            return self.move(args[0], CPU, **kwargs)
        if func in (Tensor.to, Tensor.type_as):
            return self.move(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if kwargs.get("device") is not None and not name.startswith("_parse"):
            return self.create(func, args, kwargs, tensors)
        if not any(map(on_apple, tensors)):
            return func(*args, **kwargs)

        self.check(name, tensors, kwargs)
        cpu_arguments = [tensor for tensor in tensors if not on_apple(tensor)]
        result = func(*args, **kwargs)
        if name not in MAY_MIX or on_apple(tensors[0]):
            for tensor in tensors_in([result]):
                if not any(tensor is argument for argument in cpu_arguments):
                    self.mark(tensor)
        return result

    def check(self, name, tensors, kwargs):
        self.operations += 1
        if name in NO_KERNEL:
            self.fault(f"no kernel for {name}")
        if name in ("numpy", "__array__"):
            self.fault("NumPy reads the GPU")
        if name == "_fused_adamw_" and kwargs.get("found_inf") is not None:
            self.fault("fused AdamW ignores found_inf")
        if mixes_devices(name, tensors):
            self.fault(f"mixed devices in {name}")

    def create(self, factory, args, kwargs, given_tensors):
        """Call a function that takes `device=`."""
        goes_to_apple = torch.device(kwargs["device"]).type == "mps"
        if goes_to_apple:
            if kwargs.get("generator") is not None:
                self.fault("a CPU generator for the GPU")
            kwargs["device"] = CPU
        result = factory(*args, **kwargs)
        if any(result is given and on_apple(given) != goes_to_apple for given in given_tensors):
            result = result.clone()  # a real move would not share its storage
        return self.mark(result) if goes_to_apple else result

    def move(self, tensor, *args, copy=False, **kwargs):
        """Stand in for `Tensor.to`."""
        if args and isinstance(args[0], Tensor):
            example, *rest = args
            args = (APPLE if on_apple(example) else CPU, example.dtype, *rest)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        goes_to_apple = on_apple(tensor) if device is None else device.type == "mps"
        crosses = goes_to_apple != on_apple(tensor)
        if crosses and dtype not in (None, tensor.dtype):
            self.fault("device and dtype in one call")
        if crosses and non_blocking:
            self.fault("non_blocking")
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self.mark(result) if goes_to_apple else result

    def mark(self, tensor):
        if tensor.dtype in (torch.float64, torch.complex128):
            self.fault("float64 on the GPU")
        tensor.untyped_storage().on_apple = True
        return tensor

    def fault(self, text):
        for frame in reversed(traceback.extract_stack()):
            is_ours = frame.filename.startswith(str(ROOT)) and "site-packages" not in frame.filename
            if is_ours and frame.filename != __file__:
                self.faults.add(f"{text} at {Path(frame.filename).relative_to(ROOT)}:{frame.lineno}")
                return
        self.faults.add(text)
