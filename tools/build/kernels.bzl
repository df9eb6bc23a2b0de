"""A library of only the CPU kernels that some programs need."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load(":fixtures.bzl", "run_hermetically")

def _kernel_registration_impl(ctx):
    source = ctx.actions.declare_file(ctx.label.name + ".cpp")
    arguments = ["kernels", "--cpp", source.path] + [program.path for program in ctx.files.programs if program.extension == "pte"]
    arguments += ["--yaml=" + file.path for file in ctx.files.yaml]
    run_hermetically(ctx, ctx.executable._ptekit, arguments, ctx.files.programs + ctx.files.yaml, [source])
    return DefaultInfo(files = depset([source]))

_kernel_registration = rule(
    _kernel_registration_impl,
    attrs = {
        "programs": attr.label_list(allow_files = True, allow_empty = False),
        "yaml": attr.label_list(allow_files = True, allow_empty = False),
        "_ptekit": attr.label(default = "//:ptekit", executable = True, cfg = "target"),
    },
)

def selective_kernels(name, programs, yaml, srcs = [], deps = [], **kwargs):
    """Declares a cc_library that registers the kernels that `programs` call, and no others.

    The build fails if a call has no kernel, naming the operator and the key.

    Args:
      name: the library's name.
      programs: targets with .pte files.
      yaml: a file in the format of functions.yaml, or a list of them, where later ones win.
      srcs: C++ files that define the kernels.
      deps: libraries that define kernels, or that `srcs` need. They must not register any themselves.
      **kwargs: passed to cc_library.
    """
    _kernel_registration(
        name = name + "_registration",
        programs = programs,
        yaml = [yaml] if type(yaml) == "string" else yaml,
        testonly = kwargs.get("testonly"),
        tags = kwargs.get("tags"),
    )

    # The definitions are a separate library, so that the linker can drop the kernels that nothing registers.
    cc_library(
        name = name + "_definitions",
        srcs = srcs,
        deps = deps + [Label("@python_env//:executorch")],
        linkstatic = True,
        **kwargs
    )
    cc_library(
        name = name,
        srcs = [name + "_registration"],
        deps = [name + "_definitions"],
        alwayslink = True,
        linkstatic = True,
        **kwargs
    )
