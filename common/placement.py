"""Putting a model on the devices with FSDP2, and checking there that our shortcuts give the model's own numbers."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from common import models, ranks
from common.episodes import Turn
from common.packing import pack_here
from common.settings import Settings, require
from envs import UsageError

if TYPE_CHECKING:
    from common.policy import Policy

REPLICATE_UP_TO = 4e9  # parameters; a larger frozen model is sharded


class Body(nn.Module):
    """FSDP's root: a causal model whose forward pass stops before the head."""

    def __init__(self, model: Any, dtype: torch.dtype, sharding: str) -> None:
        """Move and shard a layer at a time, so that neither the host nor a device holds a whole fp32 copy."""
        super().__init__()
        self.model = model
        self.dtype = dtype  # of the arithmetic
        names = {weight: name.replace(".base_layer.", ".") for name, weight in model.named_parameters()}
        is_trained = any(weight.requires_grad for weight in names)
        is_large = sum(weight.numel() for weight in names) > REPLICATE_UP_TO
        mesh = None
        if ranks.SIZE > 1 and (is_trained or is_large):
            mesh = _mesh(sharding, dist.group.WORLD)
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in [*reversed(layers), self]:
            for weight in module.parameters():
                if weight in names:  # or it has been moved already
                    data = models.rounded(names.pop(weight), models.read(weight), dtype)
                    # Trained weights are fp32: bf16 would round a step of 1e-6 away.
                    weight.data = data.float() if weight.requires_grad else data
            if mesh is not None:
                # The root holds the embedding and the head, which `predict` needs whole after the forward pass.
                fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=module is not self)
        if isinstance(self, FSDPModule):
            self.set_reshard_after_backward(False, recurse=False)  # and so does a second backward pass
        for buffer in model.buffers():
            buffer.data = buffer.data.to(ranks.DEVICE)

    def forward(self, inputs: dict[str, object], with_head: bool = False) -> Tensor:
        """Hidden states, (rows, tokens, width), or the model's own logits, (rows, tokens, vocabulary)."""
        with torch.autocast(ranks.DEVICE.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            if with_head:
                outputs = self.model(**inputs, use_cache=False).logits
            else:
                decoder = self.model.base_model
                if decoder is self.model:  # as in Llama 4
                    decoder = self.model.model
                outputs = decoder(**inputs, use_cache=False).last_hidden_state
        return outputs

    def show_shards(self) -> None:
        """After a pass, the root's parameters are gathered copies. Drop those, so that they are the shards again."""
        if isinstance(self, FSDPModule):
            self.reshard()


@cache
def _mesh(sharding: str, world: object) -> DeviceMesh:
    """One for all models of a `world` of processes, since each mesh's connections take GPU memory.

    With two dimensions, FSDP shards within each node, and only gradients pass between the nodes (HSDP).
    """
    by_node = sharding == "node" and ranks.SIZE > ranks.LOCAL_SIZE
    if not by_node or len(set(ranks.gather(ranks.LOCAL_SIZE))) > 1:  # nodes of unequal size cannot replicate
        return init_device_mesh(ranks.DEVICE.type, (ranks.SIZE,))
    shape = (ranks.SIZE // ranks.LOCAL_SIZE, ranks.LOCAL_SIZE)
    mesh = init_device_mesh(ranks.DEVICE.type, shape, mesh_dim_names=("replicate", "shard"))
    for group in mesh.get_all_groups():
        group.set_timeout(ranks.PATIENCE)
    return mesh


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor in one piece. All ranks must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def check_logprobs(name: str, policy: "Policy", cfg: Settings) -> None:
    """`predict` applies the head by itself, so refuse a model whose own forward pass gives something else."""
    rope = getattr(policy.model.config.get_text_config(), "rope_parameters", None) or {}
    limit = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
    # Beyond that limit, a token's log-probability depends on how long the rest of its batch is.
    require(cfg.max_context <= limit, f"{name} has LongRoPE. Set --max_context to {limit} or less.")
    (batch,) = pack_here([Turn([1, 2], [3, 4, 5, 6, 7, 8], [])], 100, tree=False)
    try:
        logits = policy.body(batch.inputs, with_head=True)[0, batch.positions, : policy.vocabulary]
        logprobs = (logits.float() / cfg.temperature).log_softmax(1)
        expected = logprobs.gather(1, batch.targets[:, None])[:, 0]
        error = float((policy.logprobs(batch) - expected).norm() / expected.norm())
    except (AttributeError, TypeError, ValueError) as cause:
        raise UsageError(f"The architecture of {name} is not supported: {cause}") from None
    tolerance = 0.02 if policy.body.dtype == torch.bfloat16 else 1e-4
    if error > tolerance:
        raise UsageError(f"The architecture of {name} is not supported: it has a head of its own kind.")
