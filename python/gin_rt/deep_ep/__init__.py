"""DeepEP's interface on gin-rt. docs/deep_ep.md says how to switch to it, and what differs."""

import torch

from ._buffer import Buffer, Config
from ._elastic import ElasticBuffer, EPHandle
from ._events import EventHandle, EventOverlap

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap", "topk_idx_t"]
