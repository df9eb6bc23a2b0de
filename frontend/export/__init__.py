"""Turns an `ExportRequest` into a program: tracing, quantizing, delegating and emitting."""
