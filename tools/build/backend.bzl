"""Macros for a backend's BUILD file."""

load(":defs.bzl", "pytest_test")

def backend_library(name, data = []):
    """Declares the Python library of a backend. The frontend finds the backend by its directory.

    Args:
      name: the directory's name.
      data: files that it reads at run time.
    """
    native.py_library(
        name = name,
        srcs = native.glob(["**/*.py"], exclude = ["tests/**"]),
        data = data,
        # Other backends cannot see it, and the frontend reaches it only by discovery.
        visibility = ["//backends:__pkg__", "//tests:__subpackages__"],
        deps = ["//backends:package", "//exir_ext"],
    )

def backend_conformance_test(name, backend):
    """Checks what users may expect of any backend.

    Args:
      name: the target's name.
      backend: the backend's name.
    """
    pytest_test(
        name = name,
        srcs = ["//tests/conformance:conformance_test.py"],
        env = {"PTEKIT_CONFORMANCE_BACKEND": backend},
        deps = ["//backends/" + backend, "//tests/support:core"],
    )
