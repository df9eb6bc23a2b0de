// What every host library starts with.
#include "older_libstdcxx.h"

#include <torch/csrc/inductor/aoti_include/cuda.h>
