"""What a backend asks of a language model, beyond one method with a KV cache."""

from dataclasses import dataclass

PREFILL = "prefill"
DECODE = "decode"


@dataclass(frozen=True)
class DecoderStyle:
    # Whether the program gets `prefill` and `decode` beside `forward`. Only one token fits `decode`, so all
    # its sizes are fixed. The backend's delegates must share their state between methods.
    has_decode_method: bool = False
    # The key of the compile spec that tells the runtime which of those methods a delegate is in.
    method_name_spec: str = "method_name"
    # Whether a sliding window's KV cache is a ring, written by `ptekit::write_ring` and read by
    # `ptekit::attend_ring`. Such a decoder cannot rewind.
    keeps_rings: bool = False
