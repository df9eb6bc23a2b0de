"""Decides which calls a backend takes, and reports why it leaves the rest on the CPU."""

from ptekit.exir_ext.partition.findings import Approximation, CpuOperator, Partition
from ptekit.exir_ext.partition.partitioner import SharedPartitioner
from ptekit.exir_ext.partition.report import Report

__all__ = ["Approximation", "CpuOperator", "Partition", "Report", "SharedPartitioner"]
