# The name is the import root: backends/vulkan is ptekit.backends.vulkan.
workspace(name = "ptekit")

load("//tools/build:environments.bzl", "python_env", "toolchain")
load("//tools/build:stubs.bzl", "builtin_rule_stubs")

builtin_rule_stubs()

toolchain(name = "toolchain")

python_env(name = "python_env")

register_toolchains("@python_env//:toolchain")
