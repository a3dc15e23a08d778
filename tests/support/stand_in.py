"""GPUs made of CPU tensors, whose storage is marked with a GPU's number.

They compute real numbers, refuse what CUDA refuses, and count launches, waits and memory. Triton
kernels run in its interpreter, where every address is checked. They know nothing of speed, of
threads that race, or of what only the compiler does.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter

from llmbus.model_files.offline_import import import_bitsandbytes

GIB = 1 << 30
T = torch.Tensor
_READS = {T.item, T.tolist, T.__bool__, T.__int__, T.__float__, T.__index__, torch.equal}
_SIZED_BY_DATA = {"nonzero", "bincount", "masked_select", "_unique2", "repeat_interleave"}
_UNSET = {"empty", "new_empty", "empty_like", "empty_strided"}


def gpu_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", None)


def _tensors(*values):
    """Finds the tensors in nested arguments. It runs for every call, where pytree is too slow."""
    found = []
    for each in values:
        if isinstance(each, T):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors(*each)
        elif isinstance(each, dict):
            found += _tensors(*each.values())
    return found


@contextmanager
def _plain_torch():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class StandIn(ExitStack):
    multi_processor_count = 2

    def __init__(self, gpus=1, memory=GIB, major=9, numbers=True):
        """Without `numbers`, its tensors are meta tensors, which may be of any size."""
        super().__init__()
        self.gpus, self.memory, self.major = gpus, memory, major
        self.backing = "cpu" if numbers else "meta"
        self.used, self.peak = Counter(), 0
        self.launches = self.syncs = self.captures = 0
        self.queued_at_sync = 0  # launches that the GPU still had to run after the last wait
        self.on_allocation = lambda size: None  # may raise
        self.current = 0  # as in `torch.cuda.device`
        self.target = None  # the GPU of the torch function in hand
        self._arriving = []  # copies to the host that nothing has waited for
        self._recording = None

    def __enter__(self):
        import_bitsandbytes()  # which would look for CUDA's own library, once it sees a GPU
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for name, stand_in in {
            "is_available": lambda: True,
            "device_count": lambda: self.gpus,
            "current_device": lambda: self.current,
            "_lazy_init": lambda: None,
            "mem_get_info": self._mem_get_info,
            "get_device_properties": lambda device: self,
            "current_stream": lambda device: SimpleNamespace(record_event=self._record_event),
            "is_current_stream_capturing": lambda: self._recording is not None,
            "set_stream": lambda stream: None,
            "device": self._device,
            "CUDAGraph": partial(_Graph, self),
            "graph": self._capture,
        }.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(T, "pin_memory", lambda tensor: tensor)
        self._watch_triton(patch)
        self.enter_context(_Functions(self))
        self.enter_context(_Operators(self))
        return self

    def place(self, tensor, gpu):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
        if not hasattr(storage, "gpu"):
            size = storage.nbytes()
            self.on_allocation(size)
            if self.used[gpu] + size > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            storage.gpu = gpu
            self.used[gpu] += size
            self.peak = max(self.peak, self.used[gpu])
            weakref.finalize(storage, self.used.subtract, {gpu: size})

    def launch(self, work):
        if self._recording is None:
            self.launches += 1
        else:
            self._recording.append(work)

    def _record_event(self):
        """Waiting for it brings only the copies to the host that were made before it."""
        return SimpleNamespace(synchronize=partial(self.sync, list(self._arriving), self.launches))

    def sync(self, copies=None, launches=None):
        assert self._recording is None, "a capture may not wait for the GPU"
        self.syncs += 1
        self.queued_at_sync = 0 if launches is None else self.launches - launches
        with _plain_torch():
            for copy in list(self._arriving):
                if copies is None or copy in copies:
                    self._arriving.remove(copy)
                    copy()

    def transfer(self, result, source, target, non_blocking):
        if None in (source, target):
            assert self._recording is None, "a graph would keep the address of host memory"
            if not non_blocking:
                self.sync()
            elif target is None:
                self._arriving.append(partial(result.copy_, result.clone()))
                _spoil(result)

    def _mem_get_info(self, device):
        gpu = device if isinstance(device, int) else device.index
        return self.memory - self.used[gpu], self.memory

    @contextmanager
    def _device(self, device):
        before, self.current = self.current, device.index
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _capture(self, graph, pool, capture_error_mode):
        self.sync()
        self.captures += 1
        self._recording = graph.work
        try:
            yield
        finally:
            self._recording = None

    def _watch_triton(self, patch):
        run, builder, bounds = (
            interpreter.InterpretedFunction.run,
            interpreter.InterpreterBuilder,
            [],
        )
        patch_language, patched = interpreter._patch_lang, set()

        def patch_once(function):
            """The interpreter would scan all of `tl` again at each call of a helper in a launch."""
            if (module := id(function.__globals__)) in patched:
                return None
            patched.add(module)
            return patch_language(function)

        def launch(kernel, *arguments, **options):
            tensors = _tensors(arguments, options)
            assert {gpu_of(each) for each in tensors} == {self.current}, "not on the current GPU"

            def work():
                with _plain_torch(), np.errstate(all="ignore"):
                    storages = [each.untyped_storage() for each in tensors]
                    bounds[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
                    patched.clear()
                    run(kernel, *arguments, **options)

            self.launch(work)
            if self._recording is None:
                work()

        def checked(access, mask_at):
            def within(builder, pointers, *rest):
                if (live := pointers.data[rest[mask_at].data.astype(bool)]).size:
                    low, high = int(live.min()), int(live.max())
                    assert any(a <= low and high < b for a, b in bounds), "outside every tensor"
                return access(builder, pointers, *rest)

            return within

        # Outside its debug mode, the interpreter computes a check for overflow and then drops it.
        options = interpreter.interpreter_builder.options
        options = replace(options, sanitize_overflow=options.debug)
        patch.setattr(interpreter.interpreter_builder, "options", options)
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(interpreter.InterpretedFunction, "run", launch)
        patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
        patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


class _Graph:
    def __init__(self, stand_in):
        self.work, self._stand_in = [], stand_in

    def pool(self):
        return 0, 1

    def replay(self):
        self._stand_in.launches += 1
        with _plain_torch():
            for work in self.work:
                work()


class _Functions(TorchFunctionMode):
    """Sees calls as they were written: their devices, and what they read back."""

    def __init__(self, stand_in):
        super().__init__()
        self.gpus = stand_in

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, gpus = dict(kwargs or {}), self.gpus
        tensors = _tensors(args, kwargs)
        found = {gpu_of(each) for each in tensors} - {None}
        if function == T.data.__set__:  # as a module does to move its weights
            return function(*args)
        if function in (T.to, T.cpu):
            return self._move(*args, **kwargs) if function is T.to else self._move(args[0], "cpu")
        if "device" in kwargs and (target := self._number(kwargs["device"])) is not None:
            if function in (torch.tensor, torch.as_tensor):
                return self._move(function(*args, **kwargs | {"device": "cpu"}), kwargs["device"])
            return self._on(target, function, args, kwargs | {"device": gpus.backing})
        if not found or function is torch._has_compatible_shallow_copy_type:
            return function(*args, **kwargs)

        own = gpu_of(tensors[0])
        for name, value in (
            ("device", torch.device("cuda", own or 0)),
            ("is_cuda", 1),
            ("is_cpu", 0),
        ):
            if function == getattr(T, name).__get__:
                return value if name == "device" else bool(value)
        assert function not in (T.numpy, T.__array__), "numpy cannot read a GPU"
        hosted = any(gpu_of(each) is None and each.ndim for each in tensors)
        if function is T.copy_:
            result = self._on(own, function, args, kwargs)
            if own != (source := gpu_of(args[1])):
                gpus.transfer(result, source, own, kwargs.get("non_blocking"))
            return result
        if function in (T.__getitem__, T.__setitem__) and own is not None:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            masks = function is T.__getitem__ and any(t.dtype == torch.bool for t in tensors[1:])
            if hosted or masks or any(isinstance(each, list | np.ndarray) for each in index):
                gpus.sync()
            hosted = False
        assert len(found) == 1 and not hosted, f"{function} got tensors on several devices"
        if function in _READS:
            gpus.sync()
        return self._on(*found, function, args, kwargs)

    def _move(self, tensor, *args, copy=False, **kwargs):
        gpus, source = self.gpus, gpu_of(tensor)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        target = source if device is None else self._number(device)
        if args and isinstance(args[0], T):
            target = gpu_of(args[0])
        if target == source:
            device = device if source is None else None
            return self._on(source, T.to, (tensor, device, dtype), {"copy": copy})
        backing = "cpu" if target is None else gpus.backing
        result = self._on(target, T.to, (tensor, backing, dtype), {"copy": True})
        gpus.transfer(result, source, target, non_blocking)
        return result

    def _number(self, device):
        if device is None or (device := torch.device(device)).type != "cuda":
            return None
        return self.gpus.current if device.index is None else device.index

    def _on(self, gpu, function, args, kwargs):
        self.gpus.target = gpu
        try:
            return function(*args, **kwargs)
        finally:
            self.gpus.target = None


class _Operators(TorchDispatchMode):
    """Sees what those calls come down to: kernels, and memory."""

    def __init__(self, stand_in):
        super().__init__()
        self.gpus = stand_in

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, gpus, name = kwargs or {}, self.gpus, operator.overloadpacket.__name__
        if gpus.target is None:
            return operator(*args, **kwargs)
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        if operator.is_view or name in ("_unsafe_view", "lift_fresh"):
            return result
        for each in _tensors(result):
            gpus.place(each, gpus.target)
        if name in _UNSET:
            return _spoil(result)
        if name in _SIZED_BY_DATA:
            gpus.sync()

        def again():
            for old, new in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
                old.copy_(new)

        gpus.launch(again)
        return result


def _spoil(tensor):
    """So that reading what was never written shows."""
    if tensor.nbytes > 1 << 24:
        return tensor
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 119)
