"""The outer program: splicing delegates into it, emitting it, and running the file without a runtime."""

__all__: list[str] = []
