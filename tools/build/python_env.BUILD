load("@ptekit//tools/build:python.bzl", "link_to_ptekit")
load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//visibility:public"])

exports_files(["python"])

# With these, `python` finds or installs the environment on a remote worker.
filegroup(
    name = "installer",
    srcs = glob(["installer/**"]),
)

# Bzlmod names ptekit's folder in runfiles `_main` or `ptekit~`, so Python imports it through a link.
# Inside that folder, the link would make a loop.
py_library(
    name = "import_root",
    data = [":links"],
    imports = ["links"],
)

link_to_ptekit(name = "links")

# ExecuTorch's core runtime, with its Module, tensor and data-loader extensions.
cc_library(
    name = "executorch",
    srcs = ["lib/libexecutorch.so"],
    hdrs = glob(["include/**/*.h"]),
    defines = [
        "C10_USING_CUSTOM_GENERATED_MACROS",
        "ET_EVENT_TRACER_ENABLED",
    ],
    includes = [
        "include",
        "include/executorch/runtime/core/portable_type/c10",
    ],
)

# Every CPU kernel, and the copies between host and device.
cc_library(
    name = "executorch_kernels",
    srcs = [
        "lib/libexecutorch_kernels_optimized.so",
        "lib/libexecutorch_threadpool.so",
    ],
    # The kernels register themselves and nothing refers to them, so the linker would drop them.
    linkopts = ["-Wl,--no-as-needed"],
    deps = [":executorch"],
)

# The XNNPACK backend, and the CPU kernels of the quantized calls that it leaves.
cc_library(
    name = "executorch_xnnpack",
    srcs = [
        "lib/libexecutorch_backend_xnnpack.so",
        "lib/libexecutorch_kernels_quantized.so",
    ],
    linkopts = ["-Wl,--no-as-needed"],
    deps = [":executorch_kernels"],
)
