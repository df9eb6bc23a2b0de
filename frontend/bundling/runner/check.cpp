// A bundle's `check`. It exits with 1 if a program fails, and with 2 if it cannot start.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>

#include "frontend/bundling/runner/isolation.h"
#include "frontend/bundling/runner/report.h"
#include "frontend/bundling/runner/running.h"

namespace ptekit::check {
namespace {

constexpr char kUsage[] =
    "usage: check [--json] [--runs N]\n"
    "Compares each program in this folder with its samples, and gives the median time of N runs, by default 50.\n"
    "With --json, the text goes to stderr.\n";
constexpr size_t kMostLibraries = 100;

// Empty if it is missing or damaged.
std::vector<Trial> read_plan() {
  std::ifstream file("plan.txt");
  std::vector<Trial> trials;
  while (file >> std::ws && !file.eof()) {
    Trial& trial = trials.emplace_back();
    for (auto* word : {&trial.name, &trial.problem, &trial.program, &trial.data, &trial.method, &trial.samples, &trial.sampled_method}) {
      file >> std::quoted(*word);
    }
    size_t count = 0;
    file >> trial.tolerance >> count;
    trial.libraries.resize(std::min(count, kMostLibraries));
    for (auto& library : trial.libraries) {
      file >> std::quoted(library);
    }
    if (!file) {
      return {};
    }
  }
  return trials;
}

// Only those that are right are timed.
std::vector<Finding> check_together(const std::vector<Trial>& trials, int runs) {
  std::vector<Finding> findings;
  std::vector<Trial> timed;
  for (const auto& trial : trials) {
    findings.push_back(in_child(1, [&] { return std::vector{compare_with_samples(trial)}; })[0]);
    if (runs && findings.back().fault.empty() && !findings.back().is_simulated) {
      timed.push_back(trial);
    }
  }
  if (timed.empty()) {
    return findings;
  }
  const auto times = in_child(timed.size(), [&] { return time_in_turns(timed, runs); });
  auto own = times.begin();
  for (auto& finding : findings) {
    if (finding.fault.empty()) {
      finding.fault = own->fault;
      for (size_t call = 0; call < own->calls.size(); ++call) {
        finding.calls[call].seconds = own->calls[call].seconds;
      }
      ++own;
    }
  }
  return findings;
}

bool enter_own_folder() {
  Dl_info self;
  const std::string library = dladdr(kUsage, &self) ? self.dli_fname : "";
  return chdir((library.substr(0, library.rfind('/')) + "/..").c_str()) == 0;
}

// The message has nothing that JSON would escape.
int cannot_start(const char* message, bool wants_json) {
  std::cerr << "error: " << message << std::endl;
  if (wants_json) {
    std::cout << "{\"error\": \"" << message << "\"}" << std::endl;
  }
  return 2;
}

}  // namespace

extern "C" int ptekit_check(int count, char** words) {
  const bool wants_json = std::find(words + 1, words + count, std::string("--json")) != words + count;
  int runs = 50;
  for (int at = 1; at < count; ++at) {
    const std::string word = words[at];
    char rest;
    if (word == "--json") {
      continue;
    }
    if (word == "--help" || word == "-h") {
      std::cout << kUsage << std::flush;
      return 0;
    }
    if (word != "--runs" || ++at == count || std::sscanf(words[at], "%6d%c", &runs, &rest) != 1 || runs < 0) {
      std::cerr << kUsage;
      return cannot_start("the only options are --json, and --runs with a number", wants_json);
    }
  }
  const auto trials = enter_own_folder() ? read_plan() : std::vector<Trial>();
  if (trials.empty()) {
    return cannot_start("the bundle's plan.txt is missing or damaged", wants_json);
  }
  std::ostream& text = wants_json ? std::cerr : std::cout;
  std::vector<Finding> findings;
  for (auto first = trials.begin(); first != trials.end();) {
    const auto end = std::find_if(first + 1, trials.end(), [&](auto& each) {
      return each.problem.empty() || each.problem != first->problem;
    });
    for (const auto& finding : check_together({first, end}, runs)) {
      text << as_text(*first++, findings.emplace_back(finding)) << std::flush;
    }
  }
  text << summary(findings) << std::flush;
  std::cout << (wants_json ? as_json(trials, findings) : "") << std::flush;
  return std::any_of(findings.begin(), findings.end(), [](auto& each) { return !each.fault.empty(); });
}

}  // namespace ptekit::check
