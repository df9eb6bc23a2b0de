"""The cases of a conformance run, one suite to a file."""
