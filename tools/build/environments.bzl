"""Offers Bazel the two environments that tools/bazel installs."""

def _folder(ctx, variable):
    folder = ctx.getenv(variable)
    if not folder:
        fail("%s is not set: run Bazel through tools/bazel, or through Bazelisk" % variable)
    return folder

def _toolchain_impl(ctx):
    prefix = _folder(ctx, "PTEKIT_TOOLCHAIN")
    ctx.symlink(prefix + "/bin/buildifier", "buildifier")
    ctx.symlink(prefix + "/include/gtest", "include/gtest")

    # conda-forge's GoogleTest needs a newer libstdc++ than some distributions have.
    for library in ctx.path(prefix + "/lib").readdir():
        if library.basename == "libstdc++.so.6" or (library.basename.startswith("libgtest") and ".so." in library.basename):
            ctx.symlink(library, "lib/" + library.basename)
    ctx.symlink(ctx.attr._build, "BUILD")

toolchain = repository_rule(
    _toolchain_impl,
    attrs = {"_build": attr.label(default = "//tools/build:toolchain.BUILD")},
    doc = "The programs and libraries of tools/toolchain.lock.",
)

# The environment's files are not action inputs, which keeps runfiles small. This script is an input. It names
# the locks' digest but no path, so a new lock reruns every action, while another user's cache folder reruns none.
_INTERPRETER = """#!/bin/bash
# {name}
exec "$(readlink -f "$(dirname "$(readlink -f "$0")")/environment")/bin/python" "$@"
"""

def _python_env_impl(ctx):
    folder = ctx.path(_folder(ctx, "PTEKIT_PYTHON_ENV"))
    ctx.symlink(folder, "environment")
    ctx.file("python", _INTERPRETER.format(name = folder.basename), executable = True)
    for part in ("include", "lib"):
        ctx.symlink(folder.get_child("lib", "python3.11", "site-packages", "executorch", part), part)
    ctx.symlink(ctx.attr._build, "BUILD")

python_env = repository_rule(
    _python_env_impl,
    attrs = {"_build": attr.label(default = "//tools/build:python_env.BUILD")},
    doc = "The packages of requirements.lock, as the Python toolchain.",
)
