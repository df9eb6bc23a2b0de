// The entry point of a bundle's `check`. It exits with 1 if a program fails, and with 2 if it cannot start.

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
constexpr int kDefaultRuns = 50;

// Reads a count, and then that many quoted strings.
std::vector<std::string> read_list(std::istream& file) {
  size_t count = 0;
  file >> count;
  std::vector<std::string> items;
  while (file && items.size() < count) {
    file >> std::quoted(items.emplace_back());
  }
  return items;
}

// Returns the trials in plan.txt, or none if that file is missing or damaged.
std::vector<Trial> read_plan() {
  std::ifstream file("plan.txt");
  std::vector<Trial> trials;
  while (file >> std::ws && !file.eof()) {
    Trial& trial = trials.emplace_back();
    for (auto* field : {&trial.name, &trial.problem, &trial.program, &trial.data, &trial.method, &trial.samples, &trial.sampled_method}) {
      file >> std::quoted(*field);
    }
    file >> trial.tolerance;
    trial.libraries = read_list(file);
    trial.call_methods = read_list(file);
    file >> trial.can_rewind >> std::quoted(trial.replay.name) >> trial.replay.warm_up_calls >> trial.replay.passes;
    if (!file) {
      return {};
    }
  }
  return trials;
}

// Checks each trial against its samples, then times those that passed in interleaved runs.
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
  const auto times = in_child(timed.size(), [&] { return time_interleaved(timed, runs); });
  auto timing = times.begin();
  for (auto& finding : findings) {
    if (finding.fault.empty()) {
      finding.fault = timing->fault;
      for (size_t call = 0; call < timing->calls.size(); ++call) {
        finding.calls[call].plain.seconds = timing->calls[call].plain.seconds;
      }
      ++timing;
    }
  }
  return findings;
}

// Checks and times a trial again with capture on, and adds the results to its finding.
void check_replayed(const Trial& trial, int runs, Finding& finding) {
  Finding checked = in_child(1, [&] { return std::vector{compare_replayed(trial)}; })[0];
  Finding timed;
  if (runs && checked.fault.empty() && !finding.is_simulated) {
    timed = in_child(1, [&] { return std::vector{time_replayed(trial, runs)}; })[0];
  }
  for (size_t call = 0; call < checked.calls.size(); ++call) {
    auto& replayed = finding.calls[call].replayed;
    replayed = checked.calls[call].replayed;
    if (replayed && call < timed.calls.size()) {
      replayed->seconds = timed.calls[call].replayed->seconds;
    }
  }
  const std::string& fault = checked.fault.empty() ? timed.fault : checked.fault;
  if (!fault.empty()) {
    finding.fault = "with capture on, " + fault;
  }
}

// Changes to the bundle's folder, which is the parent of the folder that holds this library.
bool enter_bundle_folder() {
  Dl_info self;
  const std::string library = dladdr(kUsage, &self) ? self.dli_fname : "";
  return chdir((library.substr(0, library.rfind('/')) + "/..").c_str()) == 0;
}

// Prints an error, and returns the exit status. The message must have nothing that JSON would escape.
int cannot_start(const char* message, bool wants_json) {
  std::cerr << "error: " << message << std::endl;
  if (wants_json) {
    std::cout << "{\"error\": \"" << message << "\"}" << std::endl;
  }
  return 2;
}

// Reads a number of up to six digits that is not negative, and says whether the text held exactly that.
bool parse_runs(const char* text, int& runs) {
  char trailing;
  return std::sscanf(text, "%6d%c", &runs, &trailing) == 1 && runs >= 0;
}

}  // namespace

extern "C" int ptekit_check(int argc, char** argv) {
  const bool wants_json = std::find(argv + 1, argv + argc, std::string("--json")) != argv + argc;
  int runs = kDefaultRuns;
  for (int index = 1; index < argc; ++index) {
    const std::string argument = argv[index];
    if (argument == "--json") {
      continue;
    }
    if (argument == "--help" || argument == "-h") {
      std::cout << kUsage << std::flush;
      return 0;
    }
    if (argument == "--runs" && index + 1 < argc && parse_runs(argv[index + 1], runs)) {
      ++index;
      continue;
    }
    std::cerr << kUsage;
    return cannot_start("the only options are --json, and --runs with a number", wants_json);
  }
  const auto trials = enter_bundle_folder() ? read_plan() : std::vector<Trial>();
  if (trials.empty()) {
    return cannot_start("the bundle's plan.txt is missing or damaged", wants_json);
  }
  std::ostream& text = wants_json ? std::cerr : std::cout;
  std::vector<Finding> findings;
  for (auto first = trials.begin(); first != trials.end();) {
    // The candidates of one tuning problem are adjacent, and form one group. Any other trial is alone.
    const auto end = std::find_if(first + 1, trials.end(), [&](auto& trial) {
      return trial.problem.empty() || trial.problem != first->problem;
    });
    for (auto& finding : check_together({first, end}, runs)) {
      if (finding.fault.empty() && !first->replay.name.empty()) {
        check_replayed(*first, runs, finding);
      }
      findings.push_back(finding);
      text << as_text(*first, finding) << std::flush;
      ++first;
    }
  }
  text << summary(findings) << std::flush;
  std::cout << (wants_json ? as_json(trials, findings) : "") << std::flush;
  const bool has_failure = std::any_of(findings.begin(), findings.end(), [](auto& finding) { return !finding.fault.empty(); });
  return has_failure ? 1 : 0;
}

}  // namespace ptekit::check
