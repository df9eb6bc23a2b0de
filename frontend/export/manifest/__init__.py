"""The last step of an export, which writes a manifest from the emitted program."""
