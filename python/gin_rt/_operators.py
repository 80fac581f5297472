"""Defines `torch.library` operators that are collective, so that all ranks must call them in the same order."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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


def with_gradients(
    name: str, body: Callable[..., object], save: Callable[..., None], backward: Callable[..., object]
) -> Callable[..., Any]:
    """Gives a defined operator its gradients, and returns the function by which to call it.

    That skips torch's dispatcher, which takes longer than the rest of a call, unless something traces operators.
    """
    operator = getattr(torch.ops.gin_rt, name).default
    torch.library.register_autograd(operator, backward, setup_context=save, lib=library)

    @never_compiled
    def forward(ctx: Any, *args: object) -> object:
        results = body(*args)
        save(ctx, args, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title(), (torch.autograd.Function,), methods)

    def call(tensor: Tensor, *args: object) -> Any:
        if (
            torch.compiler.is_compiling()
            or type(tensor) is not Tensor
            or torch._C._len_torch_dispatch_stack()
        ):
            return operator(tensor, *args)
        return function.apply(tensor, *args) if torch.is_grad_enabled() else body(tensor, *args)

    return call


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
