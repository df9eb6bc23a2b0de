"""Macros for a backend's BUILD file."""

load("@rules_python//python:defs.bzl", "py_library")
load(":python.bzl", "ptekit_test")

def backend_library(name, data = []):
    """Declares the Python library of a backend. The frontend finds the backend by its directory.

    Args:
      name: the directory's name.
      data: files that it reads at run time.
    """
    py_library(
        name = name,
        srcs = native.glob(["**/*.py"], exclude = ["tests/**"]),
        data = data,
        # Other backends cannot see it, and the frontend reaches it only by discovery.
        visibility = ["//backends:__pkg__", "//tests:__subpackages__"],
        deps = ["//backends:package", "//exir_ext"],
    )

def backend_conformance_test(name, backend, deps = None, count = 2, known_failures = None, flags = [], **kwargs):
    """Runs `ptekit conformance`: the whole contract, and a few cases of each other suite.

    `--test_filter` is a case's name or a pattern, as for the command's `--case`.

    Args:
      name: the target's name.
      backend: the backend's name.
      deps: its library, for a `backend_plugin`. A backend in ptekit's own `backends/` needs none.
      count: how many cases to take from each suite, or None for the command's whole run.
      known_failures: the file that lists the cases which are known to be wrong.
      flags: more flags of the command, such as `--quantize=int8`.
      **kwargs: passed to ptekit_test, such as `timeout` and `data`.
    """
    args = [backend]
    data = list(kwargs.pop("data", []))
    if count != None:
        args.append("--count=%d" % count)
    if known_failures:
        args.append("--known-failures=$(rootpath %s)" % known_failures)
        data.append(known_failures)
    ptekit_test(
        name = name,
        main = Label("//tests/conformance:main.py"),
        # Bazel splits arguments as a shell does.
        args = args + ["'%s'" % flag.replace("'", "'\\''") for flag in flags],
        data = data,
        deps = (deps or [Label("//backends/" + backend)]) + [Label("//frontend:core")],
        **kwargs
    )
