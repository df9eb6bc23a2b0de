// The trials in a bundle's plan.txt, and their results.
#pragma once

#include <string>
#include <vector>

namespace ptekit::check {

// One method of a program, with its samples. Paths are relative to the bundle's folder.
struct Trial {
  std::string name;
  // The key of a tuning problem, which its candidates share. It is empty for any other program.
  std::string problem;
  std::string program, data, method, samples, sampled_method;
  double tolerance;
  std::vector<std::string> libraries;
};

// The result of one call on a sample.
struct Call {
  // The shapes and dtypes of the inputs.
  std::string inputs;
  // The largest difference from the samples, relative to their largest value.
  double error = 0;
  std::vector<double> seconds;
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
