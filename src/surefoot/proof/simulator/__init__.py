"""Drives the production runtime through crashes, pauses, clock jumps and store faults, against a simple model."""

from surefoot.proof.simulator.model import Rule
from surefoot.proof.simulator.simulation import Outcome, simulate

__all__ = ["Outcome", "Rule", "simulate"]
