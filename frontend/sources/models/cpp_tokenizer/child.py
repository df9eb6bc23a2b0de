"""A script that runs one of ExecuTorch's C++ tokenizers, away from the process that it could log to or crash.

It reads the request that its argument names, and prints the results as JSON.
"""

import json
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# The library never returns from a pattern that matches an empty text.
_MOST_CPU_SECONDS = 20


def main() -> None:
    import pytorch_tokenizers

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
    request = json.loads(Path(sys.argv[1]).read_bytes())
    tokenizer = getattr(pytorch_tokenizers, f"Cpp{request['reader']}")()
    tokenizer.load(request["path"])

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, request["bos"], request["eos"])

    def stream(row: list[int]) -> str:
        return "".join(map(tokenizer.decode, row))

    def decode(row: list[int]) -> str:
        # Only the class for tokenizer.json can decode several tokens at once.
        return getattr(tokenizer, "decode_batch", stream)(row)

    results = {
        "encoded": [_or_none(encode, text) for text in request["texts"]],
        "decoded": [_or_none(decode, row) for row in request["rows"]],
        "streamed": _or_none(stream, request["rows"][0]),
    }
    print(json.dumps(results))


def _or_none(function: Callable[[Any], Any], argument: Any) -> Any:
    with suppress(RuntimeError, UnicodeError):
        return function(argument)
    return None


if __name__ == "__main__":
    main()
