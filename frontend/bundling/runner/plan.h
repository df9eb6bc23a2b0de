// The trials in a bundle's plan.txt, and their results.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ptekit::check {

// How to check a method once more, with its calls captured and replayed.
struct Replay {
  // The name by which the backend knows the method's delegates. It is empty if there is nothing to replay.
  std::string name;
  int warm_up_calls = 0;
  // How often all the samples are run through.
  int passes = 1;
};

// One method of a program, with its samples. Paths are relative to the bundle's folder.
struct Trial {
  std::string name;
  // The key of a tuning problem, which its candidates share. It is empty for any other program.
  std::string problem;
  std::string program, data, method, samples, sampled_method;
  double tolerance;
  std::vector<std::string> libraries;
  // The method of each call. It is empty if all calls are of `method`.
  std::vector<std::string> call_methods;
  // Whether a call can be made twice in a row. A recurrent decoder can only go on, or start again.
  bool can_rewind = true;
  Replay replay;

  const std::string& method_of(size_t call) const { return call < call_methods.size() ? call_methods[call] : method; }
};

struct Measurement {
  // The largest difference from the samples, relative to their largest value.
  double error = 0;
  std::vector<double> seconds;
};

// The result of one call on a sample.
struct Call {
  // The shapes and dtypes of the inputs.
  std::string inputs;
  Measurement plain;
  // This is set for a call that was also replayed.
  std::optional<Measurement> replayed;
};

// The result of one trial.
struct Finding {
  std::vector<Call> calls;
  // A description of what is wrong. It is empty if the trial passed.
  std::string fault;
  std::string device;
  bool is_simulated = false;
};

}  // namespace ptekit::check
