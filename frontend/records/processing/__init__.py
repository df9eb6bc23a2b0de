"""The steps by which an app prepares a task's inputs and reads its outputs, as a manifest states them.

To add a step, subclass `Step` in any module of this package. The manifest's schema finds it there.
"""
