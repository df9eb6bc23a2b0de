"""The project's macros."""

load(":python.bzl", "ptekit_test")

def source_files(name = "files", srcs = None):
    """Gathers the files of this package and of those below it, for the linters.

    Every BUILD file calls this: its parent's target fails to load otherwise.

    Args:
      name: leave as it is.
      srcs: this package's own files; all of them by default.
    """
    below = native.subpackages(include = ["**"], exclude = ["bazel-*/**"], allow_empty = True)
    here = native.package_name() + "/" if native.package_name() else ""
    native.filegroup(
        name = name,
        srcs = (srcs or native.glob(["**"], exclude = ["**/__pycache__/**"])) +
               ["//%s%s:%s" % (here, package, name) for package in below],
        visibility = ["//:__subpackages__"],
    )

def pytest_test(name, srcs, data = [], deps = [], **kwargs):
    """Runs test files in one pytest process. Keep such targets few: importing ExecuTorch takes seconds.

    Args:
      name: the target's name.
      srcs: the test files, named *_test.py, and their helpers.
      data: files that the tests read.
      deps: libraries that the tests import.
      **kwargs: passed to ptekit_test.
    """
    ptekit_test(
        name = name,
        srcs = srcs,
        main = Label("//tools/build:pytest_main.py"),
        args = ["$(rootpath %s)" % src for src in srcs if str(src).endswith("_test.py")],
        data = data + [Label("//:pyproject.toml")],
        deps = deps,
        **kwargs
    )
