"""Rules for Python programs that run in ptekit's locked environment.

They ask for no toolchain, so they work the same in a repository that has a Python of its own.
"""

def _repository_folder(ctx):
    """Returns the name of the folder that the target's repository has in runfiles."""
    return ctx.label.workspace_name or ctx.workspace_name

def _runfiles_path(ctx, file):
    return "%s/%s" % (ctx.workspace_name, file.short_path)

def _import_root_impl(ctx):
    folder = _repository_folder(ctx)
    if folder == "ptekit":
        return DefaultInfo()
    link = ctx.actions.declare_symlink(ctx.label.name)
    ctx.actions.symlink(output = link, target_path = folder)
    return DefaultInfo(runfiles = ctx.runfiles(root_symlinks = {"ptekit": link}))

import_root = rule(
    _import_root_impl,
    doc = "Links `ptekit` to this repository's folder in runfiles, so that it imports whatever Bazel names it.",
)

def _import_folders(ctx):
    """Returns the folders in runfiles that Python searches, besides their root."""
    folders = depset(transitive = [library[PyInfo].imports for library in ctx.attr.deps]).to_list()

    # From ptekit's own root, `backends` would import as a second copy of `ptekit.backends`.
    if ctx.label.workspace_name != ctx.attr._package_root.label.workspace_name:
        folders.append(_repository_folder(ctx))
    return folders

def _program_impl(ctx):
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = launcher,
        substitutions = {
            "%imports%": ":".join(_import_folders(ctx)),
            "%main%": _runfiles_path(ctx, ctx.file.main),
            "%python_binary%": _runfiles_path(ctx, ctx.file._interpreter),
        },
        is_executable = True,
    )

    libraries = ctx.attr.deps + [ctx.attr._package_root]
    runfiles = ctx.runfiles(
        files = [ctx.file.main, ctx.file._interpreter] + ctx.files._installer + ctx.files.srcs + ctx.files.data,
        transitive_files = depset(transitive = [library[PyInfo].transitive_sources for library in libraries]),
    ).merge_all([target[DefaultInfo].default_runfiles for target in libraries + ctx.attr.data])
    variables = {name: ctx.expand_location(value, ctx.attr.data) for name, value in ctx.attr.env.items()}
    return [
        DefaultInfo(executable = launcher, runfiles = runfiles),
        RunEnvironmentInfo(variables, getattr(ctx.attr, "env_inherit", [])),
    ]

_PROGRAM_ATTRIBUTES = {
    "data": attr.label_list(doc = "Files that it reads.", allow_files = True),
    "deps": attr.label_list(doc = "The py_library targets that it imports.", providers = [PyInfo]),
    "env": attr.string_dict(doc = "Variables for `bazel run` and `bazel test`, with `$(rootpath ...)` expanded."),
    "main": attr.label(doc = "The file that it runs.", allow_single_file = [".py"], mandatory = True),
    "srcs": attr.label_list(doc = "Its other source files.", allow_files = [".py"]),
    "_installer": attr.label(default = "@python_env//:installer"),
    "_interpreter": attr.label(default = "@python_env//:python", allow_single_file = True),
    "_launcher": attr.label(default = ":python_launcher.sh", allow_single_file = True),
    "_package_root": attr.label(default = "//:package_root"),
}

ptekit_binary = rule(
    _program_impl,
    attrs = _PROGRAM_ATTRIBUTES,
    executable = True,
    doc = "Like py_binary, in the locked environment.",
)

ptekit_test = rule(
    _program_impl,
    attrs = _PROGRAM_ATTRIBUTES | {"env_inherit": attr.string_list(doc = "Variables to take from the client.")},
    test = True,
    doc = "Like py_test, in the locked environment.",
)
