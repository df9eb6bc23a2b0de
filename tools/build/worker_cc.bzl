"""The C++ toolchain of remote workers.

The one that Bazel detects holds the paths, version and linker of the client's compiler.
"""

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

_TOOLS = ["ar", "cpp", "dwp", "gcc", "gcov", "ld", "llvm-cov", "nm", "objcopy", "objdump", "strip"]

def worker_cc_toolchain(name):
    """Declares a toolchain for any version of GCC in /usr/bin.

    Args:
      name: the target to give to --extra_toolchains.
    """
    cc_toolchain_config(
        name = name + "_config",
        abi_libc_version = "unknown",
        abi_version = "unknown",
        compile_flags = ["-Wall", "-fno-omit-frame-pointer"],
        compiler = "gcc",
        cpu = "k8",
        cxx_builtin_include_directories = ["/usr"],
        dbg_compile_flags = ["-g"],
        host_system_name = "x86_64-linux-gnu",
        link_flags = ["-Wl,--no-as-needed"],
        link_libs = ["-lstdc++", "-lm"],
        opt_compile_flags = ["-O2", "-DNDEBUG"],
        target_libc = "glibc",
        target_system_name = "x86_64-linux-gnu",
        tool_paths = {tool: "/usr/bin/" + tool for tool in _TOOLS},
        toolchain_identifier = name,
        unfiltered_compile_flags = ["-fno-canonical-system-headers"],
    )

    # The compiler is in the worker's image, so no file of it is an input.
    no_files = name + "_no_files"
    native.filegroup(name = no_files)
    native.cc_toolchain(
        name = name + "_tools",
        all_files = no_files,
        compiler_files = no_files,
        dwp_files = no_files,
        linker_files = no_files,
        objcopy_files = no_files,
        strip_files = no_files,
        toolchain_config = name + "_config",
    )
    native.toolchain(
        name = name,
        toolchain = name + "_tools",
        toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
        visibility = ["//visibility:public"],
    )
