"""Offers Bazel the two environments that tools/bazel installs."""

def _folder(ctx, variable):
    folder = ctx.getenv(variable)
    if not folder:
        fail("%s is not set: run Bazel through tools/bazel, or through Bazelisk" % variable)
    return folder

def _toolchain_impl(ctx):
    ctx.symlink(_folder(ctx, "PTEKIT_TOOLCHAIN") + "/bin/buildifier", "buildifier")
    ctx.file("BUILD", 'exports_files(["buildifier"])\n')

toolchain = repository_rule(_toolchain_impl, doc = "The programs of tools/toolchain.lock.")

def _python_env_impl(ctx):
    # The environment's files are not action inputs, which keeps runfiles small.
    # The lock's digest in the interpreter's path is what reruns actions after a change.
    ctx.template("BUILD", ctx.attr._build, {"%{python}": _folder(ctx, "PTEKIT_PYTHON_ENV") + "/bin/python"})

python_env = repository_rule(
    _python_env_impl,
    attrs = {"_build": attr.label(default = "//tools/build:python_env.BUILD")},
    doc = "The packages of requirements.lock, as the Python toolchain.",
)
