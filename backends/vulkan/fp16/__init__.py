"""The analyses that decide, before partitioning, which calls `force_fp16` must leave in float32."""
