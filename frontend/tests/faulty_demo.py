"""The demo backend with state of its own, and with a fault that the option `fault` chooses."""

import os
import pickle
import signal
import time
from dataclasses import dataclass, replace

import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch.export.graph_signature import InputKind

from ptekit.backends import demo
from ptekit.exir_ext.backend import LoadingRunner, Preprocessor, Verdict, option
from ptekit.exir_ext.graph import aten_op, programs
from ptekit.frontend.eager.running import resized


@dataclass(frozen=True)
class FaultyOptions(demo.BACKEND.options):
    fault: str = option("none", str, "the fault to have")


def verdict(node, constants, options):
    if aten_op(node) is torch.ops.aten.tanh.default:
        if options.fault == "overpromises":
            return Verdict(True, "it surely works")
        if options.fault == "verdict-raises":
            raise KeyError("tanh")
    return demo.BACKEND.verdict(node, constants, options)


@dataclass
class Payload:
    blob: bytes
    fault: str
    state: list
    # The positions, among the blob's outputs, of the next value of each state and of each result.
    updates: list
    results: list
    salt: int


class FaultyBackend(Preprocessor, BackendDetails):
    options = FaultyOptions

    @staticmethod
    def build(program, options):
        """Compiles with the demo backend, to which state is one more input and one more output."""
        state = [weight.tolist() for weight in programs.weights(program).values()]
        outputs = programs.outputs(program.graph)
        distinct = list(dict.fromkeys(outputs))
        positions = list(map(distinct.index, outputs))
        program.graph.output_node().args = (tuple(distinct),)
        for spec in program.graph_signature.input_specs:
            spec.kind = InputKind.USER_INPUT
        result = demo.BACKEND.details.build(program, options)
        payload = Payload(
            result.processed_bytes,
            options.fault,
            state,
            updates=positions[: len(state)],
            results=positions[len(state) :],
            salt=hash("text") if options.fault == "hash-order" else 0,
        )
        handles = {0: (-1,)} if options.fault == "foreign-handles" else result.debug_handle_map
        return replace(result, processed_bytes=pickle.dumps(payload), debug_handle_map=handles)


class Delegate:
    def __init__(self, payload, named_data):
        self.payload = pickle.loads(payload)
        self.state = list(map(torch.tensor, self.payload.state))
        self.first_shapes = None

    def __call__(self, arguments):
        payload = self.payload
        inputs = arguments[: len(arguments) - len(payload.results)]
        self.first_shapes = self.first_shapes or [list(x.shape) for x in inputs]
        if payload.fault == "keeps-first-sizes":
            inputs = list(map(resized, inputs, self.first_shapes))
        if payload.fault == "drops-long-rows":
            inputs = [x * (torch.arange(x.shape[-1]) < 24) for x in inputs]
        if payload.fault == "crashes" and b"aten.mm" in payload.blob:
            print("the accelerator is on fire", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        if payload.fault == "hangs":
            time.sleep(1000)
        slots = [None] * len({*payload.updates, *payload.results})
        outputs = demo.BACKEND.run_payload(payload.blob, {}, [*self.state, *inputs, *slots])
        if payload.fault != "forgets-state":
            self.state = [outputs[position] for position in payload.updates]
        return [outputs[position] for position in payload.results]


BACKEND = replace(
    demo.BACKEND,
    name="faulty",
    details=FaultyBackend,
    verdict=verdict,
    run_payload=LoadingRunner(Delegate),
    find_runtime=lambda: None,
    holds_state=True,
)
