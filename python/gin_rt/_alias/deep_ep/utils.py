"""The events, where DeepEP has them."""

from gin_rt.deep_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
