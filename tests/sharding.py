"""Tiny models sharded in each way, for the two processes of `sharded_cases.py`."""

import copy
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as tf
from models import tiny

SETTINGS = {"llama": {"attention_bias": True}}


def folder():
    return Path(sys.argv[1])


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def saved(model):
    """A folder that holds the model, and that both processes can read."""
    path = folder() / from_all(f"model-{len(list(folder().glob('model-*')))}")[0]
    if dist.get_rank() == 0:
        model.save_pretrained(path)
    dist.barrier()
    return path


def loaded(model, **options):
    attention = model.config._attn_implementation
    return type(model).from_pretrained(saved(model), attn_implementation=attention, **options)


def split_by(model, **options):
    return loaded(model, distributed_config=tf.distributed.DistributedConfig(**options))


def fsdp2(model, **options):
    from torch.distributed.fsdp import fully_shard

    model = copy.deepcopy(model)
    for blocks in [part for part in model.modules() if isinstance(part, torch.nn.ModuleList)]:
        for block in blocks:
            fully_shard(block, **options)
    return fully_shard(model, **options)


def hybrid(model):
    """A mesh of replicas by shards. Two processes make only one replica."""
    from torch.distributed.device_mesh import init_device_mesh

    return fsdp2(model, mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard")))


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(
        copy.deepcopy(model), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    ).eval()


WAYS = {
    "tp": partial(loaded, tp_plan="auto"),
    "fsdp2": fsdp2,
    "hybrid": hybrid,
    "fsdp_size": partial(split_by, fsdp_size=2),
    "fsdp1": fsdp1,
    "fsdp1 with its own parameters": partial(fsdp1, use_orig_params=True),
}


def both(way, family="llama", attention=None, **settings):
    """A model held whole, and the same one sharded."""
    whole = tiny(family, attention, **SETTINGS.get(family, {}), **settings)
    return whole, WAYS[way](whole)


def whole_gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {
        name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in found.items()
    }
