"""The code that all backends share. Nothing in this package knows a backend by name."""
