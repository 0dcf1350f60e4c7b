"""Fused token dispatch and combine for Mixture-of-Experts models."""

from importlib.metadata import version

from fanfold._core import (
    MIN_WINDOW_BYTES,
    CapacityError,
    Error,
    MismatchError,
    PeerTimeout,
    RoutingError,
)
from fanfold.group import Group
from fanfold.plan import Plan
from fanfold.runner import run

__version__ = version("fanfold")
__all__ = [
    "MIN_WINDOW_BYTES",
    "CapacityError",
    "Error",
    "Group",
    "MismatchError",
    "PeerTimeout",
    "Plan",
    "RoutingError",
    "run",
]
