"""Megatron-Core looks here to learn whether routing by `topk_idx` is supported."""

from deep_ep import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
