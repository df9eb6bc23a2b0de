"""Rules that make `.pte` and `.ptd` files during the build, with no network and no GPU."""

load(":python.bzl", "ptekit_binary")

def run_hermetically(ctx, tool, arguments, inputs, outputs):
    """Runs a Python tool where its result can depend on nothing but its inputs."""
    ctx.actions.run(
        executable = tool,
        arguments = arguments,
        inputs = inputs,
        outputs = outputs,
        env = {
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            # The rounding of sums, and so eager's outputs, depends on the number of threads.
            "OMP_NUM_THREADS": "1",
            "PATH": "/usr/bin:/bin",
            "PTEKIT_CUDA_CACHE": "off",
            "PYTHONHASHSEED": "0",
        },
        execution_requirements = {"block-network": ""},
        mnemonic = "ExportPte",
        progress_message = "Generating %{label}",
    )

def _pte_fixtures_impl(ctx):
    outs = ctx.outputs.outs
    if len({out.dirname: None for out in outs}) != 1:
        fail("outs must all be in one directory, which the generator gets as --outdir")
    run_hermetically(ctx, ctx.executable.generator, ["--outdir", outs[0].dirname] + ctx.attr.arguments, [], outs)
    return DefaultInfo(files = depset(outs), runfiles = ctx.runfiles(outs))

pte_fixtures = rule(
    _pte_fixtures_impl,
    attrs = {
        "arguments": attr.string_list(doc = "Further arguments for the generator."),
        "generator": attr.label(
            doc = "A ptekit_binary that takes `--outdir DIR`.",
            executable = True,
            # It is pure Python, so a second configuration would only repeat work.
            cfg = "target",
            mandatory = True,
        ),
        "outs": attr.output_list(doc = "The files that it writes.", mandatory = True, allow_empty = False),
    },
    doc = "Runs a generator. Starting one takes seconds, so let it write several fixtures.",
)

def _pte_folder_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    run_hermetically(ctx, ctx.executable.generator, ["--outdir", folder.path], [], [folder])
    return DefaultInfo(files = depset([folder]), runfiles = ctx.runfiles([folder]))

pte_folder = rule(
    _pte_folder_impl,
    attrs = {"generator": attr.label(executable = True, cfg = "target", mandatory = True)},
    doc = "Like `pte_fixtures`, for a whole folder, which has the target's name.",
)

def _pte_export_impl(ctx):
    outs = [out for out in (ctx.outputs.out, ctx.outputs.weights, ctx.outputs.samples) if out]
    arguments = ["export", "%s:%s" % (ctx.file.src.path, ctx.attr.function), "-o", ctx.outputs.out.path]
    arguments += ["--backend=" + name for name in ctx.attr.backend] + ["--io", ctx.attr.io]
    arguments += ["--option=%s=%s" % option for option in ctx.attr.options.items()]
    if ctx.attr.weights_file:
        arguments.append("--weights-file")
    if ctx.outputs.samples:
        arguments += ["--samples", ctx.outputs.samples.path]
    arguments += ["--yaml=" + file.path for file in ctx.files.kernel_yaml]
    arguments += [ctx.expand_location(flag, ctx.attr.data) for flag in ctx.attr.flags]
    run_hermetically(ctx, ctx.executable.exporter, arguments, [ctx.file.src] + ctx.files.data + ctx.files.kernel_yaml, outs)
    return DefaultInfo(files = depset(outs), runfiles = ctx.runfiles(outs))

_pte_export = rule(
    _pte_export_impl,
    attrs = {
        "backend": attr.string_list(mandatory = True, allow_empty = False),
        "data": attr.label_list(allow_files = True),
        "exporter": attr.label(default = "//:ptekit", executable = True, cfg = "target"),
        "flags": attr.string_list(),
        "function": attr.string(mandatory = True),
        "io": attr.string(default = "host", values = ["host", "device"]),
        "kernel_yaml": attr.label_list(allow_files = True),
        "options": attr.string_dict(),
        "out": attr.output(mandatory = True),
        "samples": attr.output(),
        "src": attr.label(allow_single_file = [".py"], mandatory = True),
        "weights": attr.output(),
        "weights_file": attr.bool(),
    },
)

def pte_export(name, model, backend, out = None, has_weights_file = False, weights_file = False, deps = [], **kwargs):
    """Runs `ptekit export`.

    Args:
      name: the target's name.
      model: `FILE.py:FUNCTION`, where FILE.py is a label.
      backend: a backend's name, or a list of names, which apply in order.
      out: the program's file; NAME.pte by default.
      has_weights_file: whether the backend writes a .ptd for this model unasked, as CUDA does.
      weights_file: whether to put all weights, of any backend, in a .ptd of the program's name.
      deps: the `backend_plugin` targets that it needs, and libraries that the model's file imports.
      **kwargs: `options`, a dict; `io`; `samples`, a .ptd for the example inputs and eager's outputs;
        `data`, the files that the model's file imports or reads; `kernel_yaml`, your own CPU kernels;
        `flags`, any other flags of the command, in which `$(location ...)` names a file of `data`;
        and the common attributes.
    """
    src, _, function = model.rpartition(":")
    if not src.endswith(".py"):
        fail("model must be FILE.py:FUNCTION, not %r" % model)
    out = out or name + ".pte"
    weights = out.removesuffix(".pte") + ".ptd" if weights_file or has_weights_file else None
    backends = backend if type(backend) == "list" else [backend]
    if deps:
        kwargs["exporter"] = name + "_exporter"
        ptekit_binary(
            name = kwargs["exporter"],
            main = Label("//tools/build:run_in_caller_directory.py"),
            tags = ["manual"],
            testonly = kwargs.get("testonly"),
            visibility = ["//visibility:private"],
            deps = deps + [Label("//:library")],
        )
    _pte_export(
        name = name,
        src = src,
        function = function,
        backend = backends,
        out = out,
        weights = weights,
        weights_file = weights_file,
        **kwargs
    )
