"""DeepEP's and Hybrid-EP's interfaces, translated onto fanfold."""

import torch

from deep_ep.buffer import Buffer
from deep_ep.elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from deep_ep.elastic_handle import EPHandle
from deep_ep.hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from deep_ep.utils import Config, EventHandle, EventOverlap

#: The release of DeepEP whose interface this is.
__version__ = "2.1.0"
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
