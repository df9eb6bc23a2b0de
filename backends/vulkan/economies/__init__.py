"""Rewrites of the typed graph that are kept only where they lower its price."""
