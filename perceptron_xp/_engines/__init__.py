"""Engines, which run epochs and score rows, and the policy that selects one.

`base` defines the interface, and `dispatch` selects an implementation. Numba and Triton
are imported only when a kernel is needed.
"""

from .base import Engine
from .dispatch import EnginePolicy, Workload

__all__ = ["Engine", "EnginePolicy", "Workload"]
