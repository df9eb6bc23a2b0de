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

// Escapes control characters, and any character of `special`, as JSON does.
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

std::string json_fields(const Measurement& measurement) {
  return "\"error\": " + json(measurement.error) + ", \"seconds\": " + json(measurement.seconds);
}

std::string json(const Call& call) {
  const std::string replayed = call.replayed ? ", \"replayed\": {" + json_fields(*call.replayed) + "}" : "";
  return "{\"inputs\": " + json(call.inputs) + ", " + json_fields(call.plain) + replayed + "}";
}

std::string measurement_text(Measurement measurement, double tolerance) {
  auto& seconds = measurement.seconds;
  std::sort(seconds.begin(), seconds.end());
  const std::string median = seconds.empty() ? "" : formatted(", %.4g ms", seconds[seconds.size() / 2] * 1e3);
  return formatted("          error %.1e", measurement.error) + formatted(" of %.1e allowed", tolerance) + median;
}

// Gathers what the findings say about the device into one finding.
Finding device_facts(const std::vector<Finding>& findings) {
  Finding facts;
  for (const auto& finding : findings) {
    facts.device = std::max(facts.device, finding.device);
    facts.is_simulated |= finding.is_simulated;
  }
  return facts;
}

}  // namespace

std::string as_text(const Trial& trial, const Finding& finding) {
  std::string text = (finding.fault.empty() ? "ok      " : "FAILED  ") + escaped(trial.name);
  text += finding.fault.empty() ? "\n" : ": " + escaped(finding.fault) + "\n";
  for (const auto& call : finding.calls) {
    text += measurement_text(call.plain, trial.tolerance);
    text += call.inputs.empty() ? "\n" : ", on " + call.inputs + "\n";
    if (call.replayed) {
      text += measurement_text(*call.replayed, trial.tolerance) + ", when captured and replayed\n";
    }
  }
  return text;
}

std::string summary(const std::vector<Finding>& findings) {
  const auto passed = std::count_if(findings.begin(), findings.end(), [](auto& finding) { return finding.fault.empty(); });
  const Finding facts = device_facts(findings);
  std::string where;
  if (facts.is_simulated) {
    where = " in the simulator, which has no times";
  } else if (!facts.device.empty()) {
    where = " on " + facts.device;
  }
  return std::to_string(passed) + " of " + std::to_string(findings.size()) + " passed" + where + "\n";
}

std::string as_json(const std::vector<Trial>& trials, const std::vector<Finding>& findings) {
  const Finding facts = device_facts(findings);
  std::string text = "{\"format\": \"ptekit-check-1\", \"device\": " + json(facts.device) +
      ", \"simulated\": " + json(facts.is_simulated) + ", \"programs\": [";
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
