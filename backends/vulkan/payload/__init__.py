"""The bytes of a delegate: writing them, reading them, and telling what they hold."""
