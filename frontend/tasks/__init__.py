"""Turns a transformers model into the methods and files that one task, such as chatting, needs."""
