"""The manifest, which tells an app how to use a program: its layout, its schema, and where it is stored."""
