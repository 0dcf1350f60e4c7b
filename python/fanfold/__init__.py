"""Fused token dispatch and combine for Mixture-of-Experts models."""

from importlib.metadata import version

from fanfold import nn
from fanfold._balance import balance
from fanfold._core import (
    DEFAULT_WINDOW_BYTES,
    MIN_WINDOW_BYTES,
    CapacityError,
    Error,
    MismatchError,
    PeerTimeout,
    RoutingError,
    ScaleError,
)
from fanfold._devices import default_device
from fanfold._slots import move_experts, sum_replica_gradients
from fanfold.group import Group, find_domain_size, window_bytes_for
from fanfold.placement import Placement
from fanfold.plan import Plan
from fanfold.quantised import QuantisedRows
from fanfold.report import Report
from fanfold.runner import run

# Tracebacks and pickles then name the errors as users import them.
for _error in Error, *Error.__subclasses__():
    _error.__module__ = __name__

__version__ = version("fanfold")
__all__ = [
    "DEFAULT_WINDOW_BYTES",
    "MIN_WINDOW_BYTES",
    "CapacityError",
    "Error",
    "Group",
    "MismatchError",
    "PeerTimeout",
    "Placement",
    "Plan",
    "QuantisedRows",
    "Report",
    "RoutingError",
    "ScaleError",
    "balance",
    "default_device",
    "find_domain_size",
    "move_experts",
    "nn",
    "run",
    "sum_replica_gradients",
    "window_bytes_for",
]
