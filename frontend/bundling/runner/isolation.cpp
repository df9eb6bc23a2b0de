#include "frontend/bundling/runner/isolation.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <iomanip>
#include <sstream>

namespace ptekit::check {
namespace {

void write(std::ostream& text, const Measurement& measurement) {
  text << measurement.error << ' ' << measurement.seconds.size() << ' ';
  for (const double seconds : measurement.seconds) {
    text << seconds << ' ';
  }
}

Measurement read_measurement(std::istream& text) {
  // Streams do not read "inf".
  std::string error;
  size_t count = 0;
  text >> error >> count;
  Measurement measurement{std::strtod(error.c_str(), nullptr), std::vector<double>(count)};
  for (double& seconds : measurement.seconds) {
    text >> seconds;
  }
  return measurement;
}

std::string serialize(const std::vector<Finding>& findings) {
  std::ostringstream text;
  text.precision(17);
  for (const auto& finding : findings) {
    text << std::quoted(finding.fault) << std::quoted(finding.device) << finding.is_simulated << ' ' << finding.calls.size();
    for (const auto& call : finding.calls) {
      text << std::quoted(call.inputs) << call.replayed.has_value() << ' ';
      write(text, call.plain);
      if (call.replayed) {
        write(text, *call.replayed);
      }
    }
  }
  return text.str();
}

Finding deserialize(std::istream& text) {
  Finding finding;
  size_t count = 0;
  text >> std::quoted(finding.fault) >> std::quoted(finding.device) >> finding.is_simulated >> count;
  finding.calls.resize(count);
  for (auto& call : finding.calls) {
    bool is_replayed = false;
    text >> std::quoted(call.inputs) >> is_replayed;
    call.plain = read_measurement(text);
    if (is_replayed) {
      call.replayed = read_measurement(text);
    }
  }
  return text ? finding : Finding{{}, "its process ended with no result"};
}

std::vector<Finding> failed(size_t count, const std::string& fault) { return {count, Finding{{}, fault}}; }

}  // namespace

std::vector<Finding> in_child(size_t count, const std::function<std::vector<Finding>()>& work) {
  int ends[2];
  const pid_t child = pipe(ends) ? -1 : fork();
  if (child < 0) {
    return failed(count, std::string("cannot start a process: ") + std::strerror(errno));
  }
  if (child == 0) {
    // What a library prints must not get into the results.
    dup2(STDERR_FILENO, STDOUT_FILENO);
    std::string reply;
    try {
      reply = serialize(work());
    } catch (const std::exception& error) {
      reply = serialize(failed(count, error.what()));
    }
    // `_exit` skips the runtime's static destructors, which race with the driver's.
    const int written = dprintf(ends[1], "%s\n", reply.c_str());
    _exit(written < 0 ? 1 : 0);
  }
  close(ends[1]);
  std::stringstream reply;
  char chunk[4096];
  for (ssize_t size; (size = read(ends[0], chunk, sizeof chunk)) > 0;) {
    reply.write(chunk, size);
  }
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) {
    return failed(count, std::string("the runtime crashed: ") + strsignal(WTERMSIG(status)));
  }
  std::vector<Finding> findings;
  while (findings.size() < count) {
    findings.push_back(deserialize(reply));
  }
  return findings;
}

}  // namespace ptekit::check
