"""The simulated driver is as strict as CUDA's documentation. These tests call it as a library would."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import pytest

from ptekit.backends.cuda.simulator import simulator
from ptekit.backends.cuda.simulator.limits import LaunchShape, shared_bytes_per_block
from ptekit.exir_ext.compilers import host_compiler, run

# These are the values of CUDA's own constants.
INVALID_VALUE = 1
ILLEGAL_ADDRESS = 700
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901
CAPTURE_ISOLATION = 905
CAPTURE_IMPLICIT = 906
CAPTURED_EVENT = 907
GLOBAL_MODE = 0
RELAXED_MODE = 2
COPY_BY_ADDRESS = 4
AUTO_FREE_ON_LAUNCH = 1
MAX_DYNAMIC_SHARED_SIZE = 8
PER_THREAD_STREAM = c_void_p(2)

SIZE = c_size_t(4)
KIB = 1024
READER = ctypes.CFUNCTYPE(
    ctypes.c_long, c_void_p, c_void_p, ctypes.POINTER(LaunchShape), ctypes.POINTER(c_void_p)
)
RUNNER = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_long, ctypes.c_bool)


class Driver(ctypes.CDLL):
    """The fake driver. It notes each launch's shape and each run, and interprets no kernel."""

    def configure(self, sm):
        self.shapes = []
        self.runs = []
        self.callbacks = READER(self._read), RUNNER(self._run)
        self.ptekit_configure(*self.callbacks, sm, shared_bytes_per_block(sm))

    def _read(self, manifest, name, shape, arguments):
        self.shapes.append(LaunchShape.from_buffer_copy(shape.contents))
        return len(self.shapes)

    def _run(self, ticket, is_captured):
        self.runs.append((ticket, is_captured))
        return True

    def new(self, function, *arguments):
        """Returns the handle that a function writes through its first argument."""
        handle = c_void_p()
        assert getattr(self, function)(byref(handle), *arguments) == 0
        return handle

    def begin_capture(self, mode=RELAXED_MODE):
        assert self.cudaStreamBeginCapture(PER_THREAD_STREAM, mode) == 0

    def end_capture(self, flags=AUTO_FREE_ON_LAUNCH):
        """Returns the executable graph."""
        graph = c_void_p()
        assert self.cudaStreamEndCapture(PER_THREAD_STREAM, byref(graph)) == 0
        executable = self.new("cudaGraphInstantiate", graph, ctypes.c_ulonglong(flags))
        assert self.cudaGraphDestroy(graph) == 0
        return executable

    def replay(self, executable):
        return self.cudaGraphLaunch(executable, PER_THREAD_STREAM)

    def launch(self, kernel, shared_bytes=0):
        return self.cuLaunchKernel(kernel, 5, 1, 1, 32, 1, 1, shared_bytes, PER_THREAD_STREAM, None, None)

    def copy(self, to, source):
        return self.cudaMemcpyAsync(to, source, SIZE, COPY_BY_ADDRESS, PER_THREAD_STREAM)

    def has(self, memory):
        self.ptekit_is_allocated.restype = ctypes.c_bool
        return self.ptekit_is_allocated(memory, c_void_p(memory.value + SIZE.value))


@pytest.fixture
def driver(tmp_path):
    # Under its own name, the rest of this process would take it for a real driver.
    (tmp_path / "driver.so").write_bytes(simulator().preload[0].replace(b"libcuda.so.1", b"libfake.so.1"))
    driver = Driver(str(tmp_path / "driver.so"))
    driver.configure(80)
    return driver


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Returns the address of a fat binary's magic number, in a library that has a manifest."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "image.cpp").write_text('unsigned image = 0xBA55ED50; char ptekit_manifest[] = "{}";')
    run(host_compiler(), "-shared", "-fPIC", "image.cpp", "-o", "image.so", cwd=folder)
    return byref(ctypes.c_uint.in_dll(ctypes.CDLL(str(folder / "image.so")), "image"))


def contents(memory):
    return ctypes.string_at(memory, SIZE.value)


def test_captured_work_runs_at_each_replay_and_not_before(driver, image):
    source = driver.new("cudaMalloc", SIZE)
    copied = driver.new("cudaMalloc", SIZE)
    kernel = driver.new("cuModuleLoadData", image)
    driver.begin_capture()
    assert driver.copy(copied, source) == 0
    assert driver.cudaMemsetAsync(source, ord("z"), SIZE, PER_THREAD_STREAM) == 0
    assert driver.launch(kernel) == 0
    graph = driver.end_capture()
    assert contents(source) == b"\xff" * 4 and not driver.runs

    for text in (b"abcd", b"efgh"):
        ctypes.memmove(source, text, SIZE.value)
        assert driver.replay(graph) == 0
        assert (contents(copied), contents(source)) == (text, b"zzzz")
    # The launch was read once, at capture.
    assert len(driver.shapes) == 1 and driver.runs == [(1, True), (1, True)]


def recorded_event(driver):
    event = driver.new("cudaEventCreate")
    assert driver.cudaEventRecord(event, PER_THREAD_STREAM) == 0
    return event


# Each takes the driver and memory that was allocated before the capture.
FORBIDDEN = {
    "synchronize the stream": (CAPTURE_UNSUPPORTED, lambda d, _: d.cudaStreamSynchronize(PER_THREAD_STREAM)),
    "synchronize the device": (CAPTURE_UNSUPPORTED, lambda d, _: d.cudaDeviceSynchronize()),
    "synchronize the legacy stream": (CAPTURE_IMPLICIT, lambda d, _: d.cudaStreamSynchronize(None)),
    "blocking copy": (
        CAPTURE_IMPLICIT,
        lambda d, memory: d.cudaMemcpy(memory, b"abcd", SIZE, COPY_BY_ADDRESS),
    ),
    "copy of pageable memory": (CAPTURE_UNSUPPORTED, lambda d, memory: d.copy(memory, b"abcd")),
    "query an event": (CAPTURED_EVENT, lambda d, _: d.cudaEventQuery(recorded_event(d))),
    "wait for an event": (CAPTURED_EVENT, lambda d, _: d.cudaEventSynchronize(recorded_event(d))),
    "depend on earlier work": (
        CAPTURE_ISOLATION,
        lambda d, _: d.cudaStreamWaitEvent(PER_THREAD_STREAM, d.new("cudaEventCreate"), 0),
    ),
    "free earlier memory": (INVALID_VALUE, lambda d, memory: d.cudaFreeAsync(memory, PER_THREAD_STREAM)),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_call_that_a_graph_cannot_hold_fails_the_capture(driver, name):
    error, call = FORBIDDEN[name]
    memory = driver.new("cudaMalloc", SIZE)
    driver.begin_capture()
    assert call(driver, memory) == error
    assert driver.copy(memory, memory) == CAPTURE_INVALIDATED
    assert driver.cudaStreamEndCapture(PER_THREAD_STREAM, byref(c_void_p())) == CAPTURE_INVALIDATED
    assert call(driver, memory) == 0


@pytest.mark.parametrize(("mode", "error"), [(GLOBAL_MODE, CAPTURE_UNSUPPORTED), (RELAXED_MODE, 0)])
def test_only_a_relaxed_capture_permits_a_plain_allocation(driver, mode, error):
    driver.begin_capture(mode)
    assert driver.cudaMalloc(byref(c_void_p()), SIZE) == error


@pytest.mark.parametrize(("flags", "error"), [(AUTO_FREE_ON_LAUNCH, 0), (0, INVALID_VALUE)])
def test_a_graphs_memory_lives_from_its_allocation_to_its_free(driver, flags, error):
    driver.begin_capture()
    temporary = driver.new("cudaMallocAsync", SIZE, PER_THREAD_STREAM)
    result = driver.new("cudaMallocAsync", SIZE, PER_THREAD_STREAM)
    assert driver.cudaMemsetAsync(temporary, ord("a"), SIZE, PER_THREAD_STREAM) == 0
    assert driver.copy(result, temporary) == 0
    assert driver.cudaFreeAsync(temporary, PER_THREAD_STREAM) == 0
    graph = driver.end_capture(flags)
    assert not driver.has(result)

    assert driver.replay(graph) == 0
    assert driver.has(result) and contents(result) == b"aaaa" and not driver.has(temporary)
    assert driver.replay(graph) == error


def test_a_replay_fails_once_its_memory_is_freed(driver):
    memory = driver.new("cudaMalloc", SIZE)
    driver.begin_capture()
    assert driver.cudaMemsetAsync(memory, 0, SIZE, PER_THREAD_STREAM) == 0
    graph = driver.end_capture()
    assert driver.replay(graph) == 0
    assert driver.cudaFree(memory) == 0
    assert driver.replay(graph) == ILLEGAL_ADDRESS


def test_a_kernel_has_no_memory_of_another_device(driver):
    memory = driver.new("cudaMalloc", SIZE)
    assert driver.has(memory)
    assert driver.cudaSetDevice(1) == 0
    assert not driver.has(memory)
    assert driver.cudaSetDevice(0) == 0


@pytest.mark.parametrize(("sm", "limit"), [(75, 64 * KIB), (80, 163 * KIB), (89, 99 * KIB), (90, 227 * KIB)])
def test_a_kernel_can_opt_in_to_the_shared_memory_of_its_gpu(driver, image, sm, limit):
    driver.configure(sm)
    kernel = driver.new("cuModuleLoadData", image)
    assert driver.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE, limit + 1) == INVALID_VALUE
    driver.launch(kernel)
    assert driver.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE, limit) == 0
    driver.launch(kernel)
    assert [shape.allowed_shared_bytes for shape in driver.shapes] == [48 * KIB, limit]
