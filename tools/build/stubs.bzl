"""Stubs for the three repositories that Bazel 7 would download for its own BUILD files.

The few names that those files load only forward to rules that Bazel 7 has built in.
"""

_FORWARDED = "def {0}(**kwargs):\n    native.{0}(**kwargs)\n"
_IGNORED = "def {0}(**kwargs):\n    pass\n"

def _stub_impl(ctx):
    package = ctx.attr.file.rpartition("/")[0]
    ctx.file((package or ".") + "/BUILD")
    ctx.file(ctx.attr.file, "".join(
        [_FORWARDED.format(name) for name in ctx.attr.forward] +
        [_IGNORED.format(name) for name in ctx.attr.ignore],
    ))

_stub = repository_rule(
    _stub_impl,
    attrs = {
        "file": attr.string(),
        "forward": attr.string_list(),
        "ignore": attr.string_list(),
    },
)

# buildifier: disable=unnamed-macro
def builtin_rule_stubs():
    _stub(name = "rules_cc", file = "cc/defs.bzl", forward = ["cc_library", "cc_toolchain", "cc_toolchain_suite"])
    _stub(name = "rules_python", file = "python/defs.bzl", forward = ["py_binary", "py_test"])
    _stub(name = "bazel_skylib", file = "bzl_library.bzl", ignore = ["bzl_library"])
