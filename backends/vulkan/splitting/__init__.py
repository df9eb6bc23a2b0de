"""Turns a call that is too large for the target into calls on pieces, so that lowering can ignore limits."""
