"""Formats counts, sizes and times for reports."""


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 call" and "2 calls"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def readable_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 100_000 else f"{size} bytes"


def readable_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-4:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.0f} µs"


def readable_count(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} G"
    if count >= 1e5:
        return f"{count / 1e6:.1f} M"
    return str(count)
