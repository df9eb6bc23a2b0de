load("@rules_cc//cc:defs.bzl", "cc_library")

exports_files(["buildifier"])

cc_library(
    name = "gtest_main",
    srcs = glob(["lib/*"]),
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
