"""Keeps `torch.compile` out of Python code that torch's C++ calls."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

_T = TypeVar("_T")
_SKIP_WITH_CALLEES = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def never_compiled(code: _T) -> _T:
    """Has a function, or all methods of a class, always run as they are, with all that they call.

    Below a compiled function, Dynamo takes every Python frame for a new program to compile, even one that it
    reaches through C++. Unlike `torch.compiler.disable`, this costs a call nothing, and imports no compiler.
    """
    for function in vars(code).values() if inspect.isclass(code) else [code]:
        if inspect.isfunction(function):
            eval_frame.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return code
