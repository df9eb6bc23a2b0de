"""The outer program: splicing delegates into it, emitting it, and running the finished file."""

__all__: list[str] = []
