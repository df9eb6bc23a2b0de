"""One command a file. Anything that needs torch is imported inside a command, so that help is instant."""
