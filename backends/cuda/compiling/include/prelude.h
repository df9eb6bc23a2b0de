// Every source file of a host library starts with this header.
#include "older_libstdcxx.h"

#include "library.h"
