#include "frontend/bundling/runner/report.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace ptekit::check {
namespace {

template <typename Number>
std::string formatted(const char* format, Number number) {
  char text[40];
  std::snprintf(text, sizeof text, format, number);
  return text;
}

// With control characters, and any of `special`, written as JSON does.
std::string escaped(const std::string& text, const std::string& special = "") {
  std::string result;
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && special.find(letter) == std::string::npos;
    result += is_plain ? std::string(1, letter) : formatted("\\u%04x", letter);
  }
  return result;
}

std::string json(const std::string& text) { return text.empty() ? "null" : '"' + escaped(text, "\"\\") + '"'; }
std::string json(double number) { return std::isfinite(number) ? formatted("%.6g", number) : "null"; }
std::string json(bool flag) { return flag ? "true" : "false"; }

std::string json(const Call& call);

template <typename Item>
std::string json(const std::vector<Item>& items) {
  std::string text;
  for (const auto& item : items) {
    text += (text.empty() ? "" : ", ") + json(item);
  }
  return "[" + text + "]";
}

std::string json(const Call& call) {
  return "{\"inputs\": " + json(call.inputs) + ", \"error\": " + json(call.error) + ", \"seconds\": " + json(call.seconds) + "}";
}

// What any of them says of the machine.
Finding machine(const std::vector<Finding>& findings) {
  Finding all;
  for (const auto& each : findings) {
    all.device = std::max(all.device, each.device);
    all.is_simulated |= each.is_simulated;
  }
  return all;
}

}  // namespace

std::string as_text(const Trial& trial, const Finding& finding) {
  std::string text = (finding.fault.empty() ? "ok      " : "FAILED  ") + escaped(trial.name);
  text += finding.fault.empty() ? "\n" : ": " + escaped(finding.fault) + "\n";
  for (auto call : finding.calls) {
    text += formatted("          error %.1e", call.error) + formatted(" of %.1e allowed", trial.tolerance);
    std::sort(call.seconds.begin(), call.seconds.end());
    text += call.seconds.empty() ? "" : formatted(", %.4g ms", call.seconds[call.seconds.size() / 2] * 1e3);
    text += call.inputs.empty() ? "\n" : ", on " + call.inputs + "\n";
  }
  return text;
}

std::string summary(const std::vector<Finding>& findings) {
  const auto passed = std::count_if(findings.begin(), findings.end(), [](auto& each) { return each.fault.empty(); });
  const Finding all = machine(findings);
  const auto where = all.is_simulated ? " in the simulator, which has no times" : all.device.empty() ? "" : " on " + all.device;
  return std::to_string(passed) + " of " + std::to_string(findings.size()) + " passed" + where + "\n";
}

std::string as_json(const std::vector<Trial>& trials, const std::vector<Finding>& findings) {
  const Finding all = machine(findings);
  std::string text = "{\"format\": \"ptekit-check-1\", \"device\": " + json(all.device) +
      ", \"simulated\": " + json(all.is_simulated) + ", \"programs\": [";
  for (size_t number = 0; number < trials.size(); ++number) {
    const auto& trial = trials[number];
    const auto& finding = findings[number];
    text += std::string(number ? "," : "") + "\n {\"name\": " + json(trial.name) +
        ", \"is_candidate\": " + json(!trial.problem.empty()) + ", \"passed\": " + json(finding.fault.empty()) +
        ", \"fault\": " + json(finding.fault) + ", \"tolerance\": " + json(trial.tolerance) +
        ", \"calls\": " + json(finding.calls) + "}";
  }
  return text + "\n]}\n";
}

}  // namespace ptekit::check
