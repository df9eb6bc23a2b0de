"""The library of a backend that lives in another repository."""

load("@rules_python//python:defs.bzl", "py_library")

def _entry_point_impl(ctx):
    distribution = "ptekit_backend_" + ctx.attr.backend
    contents = {
        "METADATA": "Metadata-Version: 2.1\nName: %s\nVersion: 0\n" % distribution,
        "entry_points.txt": "[ptekit.backends]\n%s = %s\n" % (ctx.attr.backend, ctx.attr.module),
    }
    files = []
    for name, text in contents.items():
        file = ctx.actions.declare_file("%s/%s-0.dist-info/%s" % (ctx.label.name, distribution, name))
        ctx.actions.write(file, text)
        files.append(file)
    return DefaultInfo(files = depset(files))

_entry_point = rule(
    _entry_point_impl,
    attrs = {
        "backend": attr.string(mandatory = True),
        "module": attr.string(mandatory = True),
    },
    doc = "Writes what `pip install` would, for Python to find the entry point in a folder of the target's name.",
)

def backend_plugin(name, module, srcs, imports = ["."], data = [], deps = [], **kwargs):
    """Declares a py_library that ptekit finds as a backend, in any program or test that depends on it.

    Args:
      name: the backend's name.
      module: the module that has its record as `BACKEND`.
      srcs: its Python files.
      imports: the folders that `module` is imported from, relative to this package.
      data: files that it reads at run time.
      deps: libraries that it imports, besides `ptekit.exir_ext`.
      **kwargs: passed to py_library.
    """
    entry_point = name + "_entry_point"
    _entry_point(name = entry_point, backend = name, module = module, visibility = ["//visibility:private"])
    py_library(
        name = name,
        srcs = srcs,
        imports = imports + [entry_point],
        data = data + [entry_point],
        deps = deps + [Label("//exir_ext")],
        **kwargs
    )
