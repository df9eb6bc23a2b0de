"""Reading and editing exported graphs, in the ATen and the edge dialect alike."""

__all__: list[str] = []
