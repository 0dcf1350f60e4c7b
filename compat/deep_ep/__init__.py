"""DeepEP's and Hybrid-EP's interfaces, translated onto fanfold."""

from deep_ep.hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from deep_ep.utils import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap", "HybridEPBuffer", "HybridEpConfigInstance"]
