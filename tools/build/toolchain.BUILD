exports_files(["buildifier"])

cc_library(
    name = "gtest_main",
    srcs = glob(["lib/*"]),
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
