"""A GPU without a GPU: the scripts' own `train`, under FSDP2 as rank 0 of 8, on tensors that have no storage.

Such a tensor has a shape, a dtype and a device, so a misplaced one raises, and the bytes that are held can be counted.
There are two devices. On `cuda` all runs but the backward pass, for which autograd asks the driver for a context.
`gpu` is an accelerator that torch lets Python define: it takes no branch that names CUDA, but it has a backward pass.

It needs a CUDA build of torch. It sees no kernel, NCCL, allocator or vLLM, and this rank takes all ranks' episodes.
Import it before anything of `common`, which reads the device when it is imported.
"""

import os
import random
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # gives collectives their shapes
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.weak import WeakIdKeyDictionary

from common import ranks

ranks.DEVICE = torch.device("cuda", 0)
ranks.SIZE = ranks.LOCAL_SIZE = 8

from support import END, make_tokenizer  # noqa: E402

from common import attention, logits, packing, policy  # noqa: E402
from common.run import _machine, checkpoint, loop, stopping  # noqa: E402

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten")}
_MOST_VALUES = 2**20  # a larger tensor's are not followed


class Device(TorchDispatchMode):
    """Tensors on the host are real. One on the device has values if they come from the host's, as a mask's do.

    All that comes from a weight reads as 0, or as True.
    """

    def __init__(self):
        super().__init__()
        self.peak = 0  # bytes
        self._values = WeakIdKeyDictionary()
        self._bytes = {}  # by the id of a storage: a weak reference to it, and its size when it was last seen
        self._held = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "prim":  # it asks for the device
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # such as `to`, which autograd would otherwise have taken apart
                return func.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = [tensor for tensor in tensors if isinstance(tensor, FakeTensor | DTensor)]
        to_device = kwargs.get("device") and kwargs["device"].type == ranks.DEVICE.type
        if not on_device and not to_device:
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            with unset_fake_temporarily():
                return self._on_host(args[0]).item()
        if func is aten.index.Tensor and args[1][0] is not None and args[1][0].dtype == torch.bool:
            with unset_fake_temporarily():  # the result's shape depends on the mask's values
                args = (args[0], [*self._on_host(args[1][0]).nonzero().T, *args[1][1:]])

        if func is aten._to_copy.default and not on_device:  # torch would keep a reference, which `_set_data` refuses
            result = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=ranks.DEVICE)
        else:
            result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor | DTensor)]
        is_known = all(tensor in self._values for tensor in on_device) and "empty" not in func.__name__
        for tensor in outputs:
            if not is_known:
                self._values.pop(tensor, None)  # it may have been changed in place
            if tensor.device.type == ranks.DEVICE.type:
                self._count((tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage())
        if is_known and outputs and all(tensor.numel() <= _MOST_VALUES for tensor in outputs):
            args, kwargs = tree_map_only(FakeTensor, self._values.get, (args, kwargs))
            with unset_fake_temporarily():
                values = func(*args, **kwargs | ({"device": "cpu"} if to_device else {}))
            self._values.update(zip(outputs, tree_leaves(values), strict=True))
        return self._on_host(result) if isinstance(result, FakeTensor) and result.is_cpu else result

    def _on_host(self, tensor):
        if not isinstance(tensor, FakeTensor | DTensor):
            return tensor
        with unset_fake_temporarily():
            known = self._values.get(tensor)
            return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype) if known is None else known

    def _count(self, storage):
        key = id(storage)
        reference, before = self._bytes.get(key) or (weakref.ref(storage, lambda _: self._free(key)), 0)
        self._bytes[key] = reference, storage.nbytes()
        self._held += storage.nbytes() - before
        if self._held > self.peak:
            self.peak = max(self.peak, self.held())

    def _free(self, key):
        self._held -= self._bytes.pop(key)[1]

    def held(self):
        """The bytes now. FSDP empties a storage without any operation, so all are looked at again."""
        storages = [(key, reference, reference()) for key, (reference, _) in list(self._bytes.items())]
        self._bytes = {key: (reference, one.nbytes()) for key, reference, one in storages if one is not None}
        self._held = sum(size for _, size in self._bytes.values())
        return self._held


class Sampler:
    """In place of vLLM. It writes a, b and - at random, and checks the weights that it is given."""

    is_awake = False

    def __init__(self, cfg, vocabulary, stop_ids):
        self.stop_ids = stop_ids
        self._limit = cfg.max_new_tokens
        self._ids = [*make_tokenizer().convert_tokens_to_ids(list("aabb-")), END]

    def wake(self, weights):
        Sampler.is_awake = True
        for name, weight in weights:
            assert (type(weight), weight.device, weight.dtype) == (FakeTensor, ranks.DEVICE, torch.bfloat16), name

    def submit(self, episode, prompt, temperature, seed):
        reply = random.Random(seed).choices(self._ids, k=self._limit)
        if END in reply and END in self.stop_ids:
            reply = reply[: reply.index(END) + 1]
        future = Future()
        future.set_result((reply, [-1.0] * len(reply)))
        return future

    def step(self):
        return True

    def sleep(self):
        Sampler.is_awake = False

    def release(self, *_):
        pass

    serve_others = close = release


class _Nothing:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return _Nothing

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def _driver():
    """What the functions of `torch.cuda` would answer."""
    answers = dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed_all"])
    answers |= dict.fromkeys(["get_rng_state", "set_rng_state", "is_current_stream_capturing"], False)
    answers |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "_is_in_bad_fork"], True)
    answers |= {"current_device": 0, "device_count": 8, "get_device_name": "fake", "get_device_capability": (9, 0)}
    answers["get_amp_supported_dtype"] = [torch.bfloat16]
    answers["get_device_properties"] = SimpleNamespace(total_memory=79 * 2**30, major=9, minor=0)
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    functions["mem_get_info"] = lambda _: ((30 if Sampler.is_awake else 70) * 2**30, 79 * 2**30)  # free, and in all
    return functions | dict.fromkeys(["Stream", "Event", "current_stream", "stream"], _Nothing)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """torch would ask the driver which kernel to take. Neither of these holds queries x keys, unless as a mask."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    if not isinstance(attn_mask, torch.Tensor):
        return aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]
    assert key.shape[1] == query.shape[1], "With a mask and grouped keys, a GPU falls back to the slow kernel."
    mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, scale=scale)[0]


def _set_data(tensor, data):
    """`tensor.data = data`, which is how a weight moves to the device. A real tensor would refuse a fake one's."""
    if isinstance(tensor, FakeTensor) or not isinstance(data, FakeTensor):
        return torch._C.TensorBase.data.__set__(tensor, data)
    with _disable_current_modes():
        layout = data.untyped_storage(), data.storage_offset(), data.shape, data.stride()
        moved = FakeTensor(data.fake_mode, torch.empty(0, dtype=data.dtype, device="meta").set_(*layout), data.device)
    moved._is_param = isinstance(tensor, torch.nn.Parameter)
    torch.utils.swap_tensors(tensor, moved.requires_grad_(tensor.requires_grad))


def _save(tensors, checkpoint_id, no_dist):
    os.makedirs(checkpoint_id)


def _step_on_zeros(student, step=policy.Student.step):
    """Where there is no backward pass, so that clipping and AdamW have gradients."""
    for weight in student.parameters.values():
        weight.grad = torch.zeros_like(weight)
    step(student)


class _FakeTensors(FakeTensorMode):
    avoid_device_init = True


def _define_gpu():
    _setup_privateuseone_for_python_backend("gpu", SimpleNamespace(**_driver()))
    # It has no autocast, but under FSDP the weights are bf16 anyway.
    _LIBRARIES["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # Without a kernel, torch would take seven steps for this, each with a tensor of its own. CUDA takes one.
    _LIBRARIES["aten"].impl("silu_backward", lambda gradient, _: torch.empty_like(gradient), "PrivateUse1")


@contextmanager
def device(kind):
    """Inside, scripts train on a fake `cuda` or `gpu`. The second takes the first's place in torch for good."""
    if kind == "gpu" and not hasattr(torch, "gpu"):
        _define_gpu()
    ranks.DEVICE = torch.device(kind, 0)
    generator = torch.Generator
    stand_ins = {
        torch.cuda: _driver(),
        torch: {"Generator": lambda _: generator()},
        torch.Tensor: {"data": property(torch._C.TensorBase.data.__get__, _set_data)},
        torch.nn.functional: {"scaled_dot_product_attention": _attention},
        attention: {"causal_lower_right": lambda queries, keys: "causal"},
        logits: {"CHUNK_LOGITS": logits.CHUNK_LOGITS | {kind: logits.CHUNK_LOGITS["cuda"]}},
        loop: {"VllmSampler": Sampler},
        # The other ranks hold shards and nothing else
        ranks: {"gather": lambda value: [value], "share": list, "start": _Nothing, "stop": _Nothing},
        packing: {"ranks": SimpleNamespace(**vars(ranks) | {"SIZE": 1, "gather": lambda value: [value]})},
        stopping: {"end_with_other_ranks": lambda: _Nothing},
        # A checkpoint has no numbers to write
        checkpoint: {"sharded": SimpleNamespace(save=_save, load=_Nothing, FileSystemReader=_Nothing)},
    }
    if kind == "cuda":
        stand_ins[torch.Tensor]["backward"] = _Nothing
        stand_ins[policy.Student] = {"step": _step_on_zeros}
    else:  # the run takes it for a CPU, and would refuse to leave the fake GPUs idle
        stand_ins[_machine] = {"_check_driver": _Nothing}
    with ExitStack() as stack:
        for owner, names in stand_ins.items():
            stack.enter_context(patch.multiple(owner, create=True, **names))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        dist.init_process_group("fake", rank=0, world_size=ranks.SIZE, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        stack.enter_context(_FakeTensors(allow_non_fake_inputs=True))
        yield stack.enter_context(Device())
