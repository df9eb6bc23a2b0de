"""What the tasks that generate tokens share: KV caches, their checks, and the generation loop."""
