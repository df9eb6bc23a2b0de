"""Rules for Python programs that run in ptekit's locked environment.

They ask for no toolchain, so they work the same in a repository that has a Python of its own.
"""

load("@rules_python//python:defs.bzl", "PyInfo")

_OUR_REPOSITORY = Label("//:package_root").workspace_name

def _runfiles_folder(ctx, repository):
    """Returns the name of a repository's folder in runfiles. The main repository's own name is empty."""
    return repository or ctx.workspace_name

def _runfiles_path(ctx, file):
    return "%s/%s" % (ctx.workspace_name, file.short_path)

def _link_to_ptekit_impl(ctx):
    link = ctx.actions.declare_symlink(ctx.label.name + "/ptekit")
    ctx.actions.symlink(output = link, target_path = "../../" + _runfiles_folder(ctx, _OUR_REPOSITORY))
    return DefaultInfo(files = depset([link]))

link_to_ptekit = rule(
    _link_to_ptekit_impl,
    doc = "In a repository's top package, makes `NAME/ptekit` lead to ptekit's folder in runfiles.",
)

def _import_folders(ctx, libraries):
    """Returns the folders in runfiles that Python searches, besides their root."""
    folders = depset(transitive = [library[PyInfo].imports for library in libraries]).to_list()

    # From ptekit's own root, `backends` would import as a second copy of `ptekit.backends`.
    if ctx.label.workspace_name != _OUR_REPOSITORY:
        folders.append(_runfiles_folder(ctx, ctx.label.workspace_name))
    return folders

def _program_impl(ctx):
    libraries = ctx.attr.deps + [ctx.attr._package_root]
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = launcher,
        substitutions = {
            "%imports%": ":".join(_import_folders(ctx, libraries)),
            "%main%": _runfiles_path(ctx, ctx.file.main),
            "%python_binary%": _runfiles_path(ctx, ctx.file._interpreter),
        },
        is_executable = True,
    )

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
