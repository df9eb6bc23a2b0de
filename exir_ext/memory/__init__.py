"""Orders a delegate's steps and plans its memory, for a backend's own kind of graph."""

from ptekit.exir_ext.memory.allocations import share_allocations
from ptekit.exir_ext.memory.arena import Arena, plan_arena
from ptekit.exir_ext.memory.liveness import Lifetime, Step, lifetimes, live_bytes
from ptekit.exir_ext.memory.scheduling import schedule

__all__ = [
    "Arena",
    "Lifetime",
    "Step",
    "lifetimes",
    "live_bytes",
    "plan_arena",
    "schedule",
    "share_allocations",
]
