"""The analyses that decide which calls `force_fp16` leaves in float32."""
