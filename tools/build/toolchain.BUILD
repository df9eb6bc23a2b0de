load("@rules_cc//cc:defs.bzl", "cc_library")

exports_files(["buildifier"])

cc_library(
    name = "gtest_main",
    srcs = glob(["lib/*"]),
    hdrs = glob(["include/gtest/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "image_codecs",
    srcs = glob(["codecs/*"]),
    hdrs = glob([
        "include/*.h",
        "include/libexif/*.h",
    ]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "nlohmann_json",
    hdrs = glob(["include/nlohmann/**/*.hpp"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
