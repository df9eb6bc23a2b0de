"""A decoder is checked with KV caches that hold only the rows that were written."""

import pytest
import torch

import ptekit
from ptekit.exir_ext.decoder_operators import attend, attend_ring, write_ring, write_rows
from ptekit.frontend.tasks.decoders import causal_checks
from ptekit.frontend.tasks.decoders.compact_cache import CompactCache
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.resident import most_growth

LENGTH = 12


@pytest.mark.parametrize(("write", "read", "window"), [(write_rows, attend, 0), (write_ring, attend_ring, 5)])
def test_a_compact_cache_follows_a_plain_one(write, read, window):
    torch.manual_seed(0)
    plain = torch.zeros(1, LENGTH, 2, 4)
    compact = CompactCache.zeros_like(plain)
    for step in range(60):
        count = int(torch.randint(1, 4, ()))
        position = torch.randint(3 * LENGTH if window else LENGTH - count + 1, (1,))
        rows = torch.randn(1, count, 2, 4)
        query = torch.randn(1, count, 4, 4)
        sources = torch.randint(LENGTH, (LENGTH,))
        results = []
        for cache in (plain, compact):
            if step % 7 == 6:
                cache.copy_(cache.index_select(1, sources))
            if step % 25 == 24:
                cache.zero_()
            written = write(cache, rows, position)
            results.append(read(query, written, written, position, count, True, 0.5, window, 0.0, None))
            # Only the copy changes a cache.
            assert not cache.equal(written)
            cache.copy_(written)
        assert compact.expanded().equal(plain)
        assert torch.equal(*results)


@pytest.mark.parametrize("change", [lambda cache: cache.add_(1), lambda cache: cache[0].zero_()])
def test_a_write_that_would_be_lost_is_an_error(change):
    with pytest.raises(NotImplementedError, match="a compact KV cache cannot take"):
        change(CompactCache.zeros_like(torch.zeros(1, LENGTH, 2, 4)))


def test_no_step_of_an_export_holds_the_kv_cache(monkeypatch):
    # The checks are then those of a large model.
    monkeypatch.setattr(causal_checks, "_MOST_UNCACHED_MULTIPLICATIONS", 1)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    model = small("llama", num_hidden_layers=8, max_position_embeddings=8192, **heads)

    def growth(context):
        settings = {"task": "text-generation", "context": context, "tokenizer": tokenizer()}
        return most_growth(lambda: ptekit.lower(model, **settings))

    # The first export of a process pages the libraries in.
    growth(256)
    cache_bytes = 8 * 2 * 8192 * 4 * 64 * 4
    assert growth(8192) < cache_bytes / 4
