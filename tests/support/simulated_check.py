"""Runs a bundle's `check` over the simulated CUDA driver: python -m THIS DRIVER.so BUNDLE SM [FLAG...]."""

import ctypes
import os
import sys

if __name__ == "__main__":
    driver, bundle, sm, *flags = sys.argv[1:]
    os.environ |= {"TRITON_INTERPRET": "1", "PTEKIT_SIMULATED_SM": sm, "OMP_NUM_THREADS": "1"}
    ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    from ptekit.backends.cuda.simulator.launches import prepare

    prepare(None)
    argv = (ctypes.c_char_p * (len(flags) + 1))(b"check", *map(os.fsencode, flags))
    # PyDLL keeps the GIL during a call, so that the processes that the runner forks hold it.
    runner = ctypes.PyDLL(os.path.join(os.path.abspath(bundle), "lib", "libcheck.so"))
    os._exit(runner.ptekit_check(len(argv), argv))
