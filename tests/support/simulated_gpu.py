"""A stand-in for a GPU, so that a machine without one can check what goes where.

It computes on the CPU, but refuses tensors from both sides in one operation, and knows which operations would wait.
Torch can register such a device only once, so `install` needs a process of its own.
"""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vcc_lightning._utils import float64

if not hasattr(backend_registration, "_DummyBackendModule"):
    pytest.skip("this torch cannot register a device from Python", allow_module_level=True)

FLAGS = (
    "--trainer.inference_mode false "
    """--trainer.accelerator '{"class_path": "simulated_gpu.Accelerator"}' """
    """--trainer.strategy '{"class_path": "SingleDeviceStrategy", "init_args": {"device": "simulated:0"}}'"""
)
_COPIES = {"_to_copy", "to", "copy_"}
_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "_linalg_check_errors"}
_state = SimpleNamespace(may_wait=True, operations=0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype != torch.float64 or float64.has_float64(torch.device("simulated")), "it has no float64"
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="simulated:0"
        )
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        name, kwargs = operation.__name__.partition(".")[0], dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        target = kwargs.get("device") or (args[0].device if name in _COPIES else torch.device("simulated"))
        if name in _COPIES:
            source = args[name == "copy_"]
            is_queued = target.type != "cpu" and (kwargs.get("non_blocking") or args[2:] == (True,))
            waits = source.device.type != target.type and not is_queued
        else:
            assert all(type(tensor) is cls or tensor.ndim == 0 for tensor in tensors), f"{name} mixes devices"
            has_mask = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in tensors[1:])
            waits = name in _READS or has_mask or (name == "linalg_cholesky_ex" and kwargs.get("check_errors"))
        assert _state.may_wait or not waits, f"{name} waits for the device"
        _state.operations += 1

        given = {id(tensor.values_on_cpu): tensor for tensor in tensors if type(tensor) is cls}
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.values_on_cpu, (args, kwargs))
        result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if target.type == "cpu":
            return result
        return tree_map_only(
            torch.Tensor, lambda values: given[id(values)] if id(values) in given else cls(values), result
        )


class _Arrivals(TorchDispatchMode):
    """For operations that name the device, and have no tensor on it yet."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") == torch.device("simulated:0"):
            return OnDevice.__torch_dispatch__(operation, types, args, kwargs)
        return operation(*args, **kwargs or {})


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed(self, seed):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16]


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class ForbidWaiting(Callback):
    """Between two logged steps."""

    def on_train_batch_start(self, trainer, *_):
        interval = trainer.log_every_n_steps
        _state.may_wait = trainer.global_step < interval or (trainer.global_step + 1) % interval == 0

    def on_train_end(self, *_):
        assert _state.operations > 1000, "the device was not used"

    def on_exception(self, *_):
        _state.may_wait = True


def install(*, has_float64):
    backend_registration._setup_privateuseone_for_python_backend("simulated", _Backend())
    torch.autograd.set_multithreading_enabled(False)
    _Arrivals().__enter__()
    # This one function goes past the mode.
    on_cpu = torch.tensor
    torch.tensor = lambda *args, device=None, **kwargs: on_cpu(*args, **kwargs).to(device)
    if not has_float64:
        float64.WITHOUT_FLOAT64.add("simulated")
