// A bundle's plan.txt, and what comes of it.
#pragma once

#include <string>
#include <vector>

namespace ptekit::check {

// One method of a program, with its samples. Paths are from the bundle's folder.
struct Trial {
  std::string name;
  // The candidates of one tuning problem share this.
  std::string problem;
  std::string program, data, method, samples, sampled_method;
  double tolerance;
  std::vector<std::string> libraries;
};

struct Call {
  std::string inputs;
  // The largest difference from the samples, over their largest value.
  double error = 0;
  std::vector<double> seconds;
};

struct Finding {
  std::vector<Call> calls;
  // Empty if it passed.
  std::string fault;
  std::string device;
  bool is_simulated = false;
};

}  // namespace ptekit::check
