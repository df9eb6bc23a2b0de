"""Decides what a backend takes, and says why it leaves the rest."""

from ptekit.exir_ext.partition.findings import Approximation, CpuOperator, Partition
from ptekit.exir_ext.partition.partitioner import SharedPartitioner
from ptekit.exir_ext.partition.report import Report

__all__ = ["Approximation", "CpuOperator", "Partition", "Report", "SharedPartitioner"]
