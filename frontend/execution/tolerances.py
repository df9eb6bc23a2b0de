"""Every limit on how far a result may be from eager PyTorch's.

Unless a comment says otherwise, a limit is the largest difference divided by the largest expected value.
"""

# A float32 program. Whole models lose about a tenth of this to rounding.
FLOAT32 = 1e-4
# A task's traced method against the model's own library, which orders its arithmetic differently.
TRACED_TASK = 5e-4
# A program against its samples, by the coarsest dtype or weight encoding in it. `verify` has the model at
# hand, so it measures what these do to that model instead.
BY_PRECISION = {"float16": 1e-2, "bfloat16": 5e-2, "fp16": 1e-2, "int8": 5e-2, "int4": 0.3, "auto": 0.3}

# When `verify` cannot reproduce a file's quantized weights, it allows this many times what its own lose...
UNKNOWN_WEIGHTS_FACTOR = 3
# ...and at least this much, or the second of these if the ranges of int8 activations are unknown too.
UNKNOWN_WEIGHTS = 1e-2
UNKNOWN_ACTIVATION_RANGES = 0.1

# An output may stray this many times as far as eager does when it emulates the program's rounding.
NOISE_FACTOR = 4
# One slice of an output may stray further, since it has fewer samples of that noise.
SLICE_NOISE_FACTOR = 12
# The largest of a few samples of noise may fall far short of its true size. So the factor for a slice grows
# by this, divided by the square of the number of samples.
FEW_SAMPLES_FACTOR = 800
# This absolute error is always allowed in a slice, since a GPU's functions are not accurate relative to a
# tiny result.
SLICE_FLOOR = 1e-6

# An input is worth trying only if rounding alone moves its result by less than this.
WELL_CONDITIONED = 2.5e-2
# A match within more than this says little, so `verify` lists the call as not checked closely.
UNINFORMATIVE = 0.2
# In the search for an intermediate value, a tensor is ruled out if a few of its elements are off by this.
SPOT_CHECK = 0.5
