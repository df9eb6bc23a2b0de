"""Serves `RealRuntime`: runs programs in ExecuTorch's own runtime, with the Vulkan backend loaded if set."""

import ctypes
import os
import pickle
import sys


def main():
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from executorch.runtime import Runtime

    runtime = Runtime.get()
    if library := os.environ.get("PTEKIT_VULKAN_RUNTIME"):
        # Loading it registers the backend with the core library, which the line above loaded.
        ctypes.CDLL(library)
    while requests.peek(1):
        buffer, name, calls = pickle.load(requests)
        try:
            program = runtime.load_program(buffer)
            method = program.load_method(name)
            reply = [pickle.loads(pickle.dumps(method.execute(inputs))) for inputs in calls]
            del method, program
        except RuntimeError as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()
    # The runtime's static destructors race with the driver's.
    os._exit(0)


if __name__ == "__main__":
    main()
