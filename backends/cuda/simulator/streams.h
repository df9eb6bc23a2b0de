// Streams, and their capture into graphs. The rules are those of "Creating a Graph Using Stream Capture" and
// "Graph Memory Nodes" in CUDA's programming guide.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "memory.h"

namespace ptekit::simulator {

inline thread_local cudaError_t last_error = cudaSuccess;

// Logs why a call fails, and returns its error.
inline cudaError_t fail(cudaError_t error, const std::string& reason) {
  std::fprintf(stderr, "a simulated CUDA call failed: %s\n", reason.c_str());
  return last_error = error;
}

// One piece of work on a stream. It holds all its arguments by value.
struct Node {
  cudaGraphNodeType type;
  std::function<cudaError_t()> run;
  // The memory that the node allocates or frees, if it does.
  std::shared_ptr<Block> block;
};

// A graph that is captured from one stream is a chain.
using Graph = std::vector<Node>;

struct Capture {
  cudaStreamCaptureMode mode;
  Graph graph;
  bool is_invalidated = false;
};

// These are never destroyed, since the runtime uses streams as the process ends.
inline auto& captures = *new std::map<cudaStream_t, Capture>;
inline auto& non_blocking_streams = *new std::set<cudaStream_t>;

inline bool is_legacy(cudaStream_t stream) { return stream == nullptr || stream == cudaStreamLegacy; }

// Returns a stream's capture, or null if its work runs at once.
inline Capture* capture_of(cudaStream_t stream) {
  const auto entry = captures.find(stream);
  return entry == captures.end() ? nullptr : &entry->second;
}

// Fails a call, and the captures that it disturbs. The call succeeds if it disturbs none.
inline cudaError_t invalidate_captures(
    const std::function<bool(cudaStream_t, const Capture&)>& is_disturbed, cudaError_t error, const std::string& what) {
  bool has_disturbed = false;
  for (auto& [stream, capture] : captures) {
    if (is_disturbed(stream, capture)) {
      capture.is_invalidated = true;
      has_disturbed = true;
    }
  }
  return has_disturbed ? fail(error, what + " is not permitted during stream capture") : cudaSuccess;
}

inline cudaError_t refuse_if_capturing(cudaStream_t stream, cudaError_t error, const std::string& what) {
  return invalidate_captures([&](cudaStream_t other, const Capture&) { return other == stream; }, error, what);
}

// The legacy stream, which blocking copies use, waits for every stream but the non-blocking ones.
inline cudaError_t use_legacy_stream(const std::string& what) {
  const auto is_blocking = [](cudaStream_t stream, const Capture&) { return !non_blocking_streams.count(stream); };
  return invalidate_captures(is_blocking, cudaErrorStreamCaptureImplicit, what);
}

// Only a relaxed capture permits the calls that take effect outside any stream, such as `cudaMalloc`.
inline cudaError_t make_unsafe_call(const std::string& what) {
  const auto is_strict = [](cudaStream_t, const Capture& capture) { return capture.mode != cudaStreamCaptureModeRelaxed; };
  return invalidate_captures(is_strict, cudaErrorStreamCaptureUnsupported, what);
}

// Records work if the stream is being captured, and otherwise runs it.
inline cudaError_t submit(cudaStream_t stream, Node node) {
  if (Capture* capture = capture_of(stream)) {
    if (capture->is_invalidated) {
      return last_error = cudaErrorStreamCaptureInvalidated;
    }
    capture->graph.push_back(std::move(node));
    return cudaSuccess;
  }
  if (is_legacy(stream)) {
    if (const auto error = use_legacy_stream("a blocking copy, or other work on the legacy stream,")) {
      return error;
    }
  }
  return node.run();
}

// An instantiated graph. It has its own copy of the nodes, so it outlives the graph that it was made from.
struct Executable {
  cudaError_t launch() const {
    for (const Node& node : graph) {
      if (node.type == cudaGraphNodeTypeMemAlloc && node.block->is_live()) {
        if (!frees_on_launch) {
          return fail(cudaErrorInvalidValue, "a graph was launched again before its allocations were freed");
        }
        node.block->free();
      }
    }
    for (const Node& node : graph) {
      if (const auto error = node.run()) {
        return error;
      }
    }
    return cudaSuccess;
  }

  Graph graph;
  bool frees_on_launch;
};

} // namespace ptekit::simulator
