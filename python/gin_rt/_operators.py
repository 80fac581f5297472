"""Defines `torch.library` operators that are collective, so that all ranks must call them in the same order."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gin_rt._dynamo import never_compiled

library = torch.library.Library("gin_rt", "FRAGMENT")


def define(schema: str, body: Callable[..., object], empty_results: Callable[..., object]) -> None:
    """Defines an operator. `empty_results` takes its arguments, and makes tensors like those that it returns."""
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, never_compiled(body), "CompositeExplicitAutograd")

    def traced(*args: object) -> object:
        _keep_in_order(name)
        return empty_results(*args)

    torch.library.register_fake(f"gin_rt::{name}", traced, lib=library)


@functools.cache
def _keep_in_order(name: str) -> None:
    """Has Inductor keep the operator in the program's order, among torch's collectives and other such operators.

    Otherwise it orders independent calls by their sizes, which differ between ranks. Importing it takes seconds,
    so this waits until the operator is traced. An ordered effect would be the usual way, but in torch 2.11
    that neither holds Inductor back nor works with activation checkpoints.
    """
    from torch._inductor import ir, lowering
    from torch.utils._pytree import tree_map_only

    operator = getattr(torch.ops.gin_rt, name).default

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def lower(*args: object) -> Any:
        return tree_map_only(ir.IRNode, ir.TensorBox.create, ir._CollectiveKernel.create(operator, *args))
