"""Lets one thread trace at a time, since `torch.export` changes state of the whole process."""

from ptekit.exir_ext.forking import ProcessLock

one_at_a_time = ProcessLock()
