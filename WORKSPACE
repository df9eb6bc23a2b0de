# For --noenable_bzlmod. It says the same as MODULE.bazel.
workspace(name = "ptekit")

load("//tools/build:environments.bzl", "ptekit_environments")

ptekit_environments()

register_toolchains("//tools/build/toolchains:python")
