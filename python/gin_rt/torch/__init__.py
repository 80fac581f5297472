"""The `torch.distributed` backend "gin". Importing this module registers it."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from gin_rt._native import Communicator
from gin_rt.torch._group import NAME, ProcessGroupGin
from gin_rt.torch._links import Options
from gin_rt.torch._mixed import ProcessGroupGinAndGloo

__all__ = ["Options", "ProcessGroupGin", "communicator", "register"]


def _new_group(description: Any, options: object) -> ProcessGroupGin:
    # torch does not tell a backend which others its group has.
    config = sys._getframe(1).f_locals.get("backend_config")
    has_gloo = config is not None and config.get_device_backend_map().get("cpu") == "gloo"
    return (ProcessGroupGinAndGloo if has_gloo else ProcessGroupGin)(description, options)


def register() -> None:
    """Registers the backend. torch 2.14 and later call this by themselves, through an entry point."""
    dist.Backend.register_backend(NAME, _new_group, extended_api=True, devices=["cpu", "cuda"])


def communicator(device: torch.device | str, group: dist.ProcessGroup | None = None) -> Communicator:
    """Collective: the group's own communicator on `device`.

    The group's collectives copy less when they are given tensors from its `empty`. Do not close it.
    """
    group = group or dist.group.WORLD
    if not isinstance(group, ProcessGroupGin):
        raise TypeError(f'`group` must be a process group of the backend "gin", not {group!r}')
    return group.links.of_group(torch.device(device)).link.comm


register()
