#include "frontend/bundling/runner/isolation.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <iomanip>
#include <sstream>

namespace ptekit::check {
namespace {

std::string packed(const std::vector<Finding>& findings) {
  std::ostringstream text;
  text.precision(17);
  for (const auto& each : findings) {
    text << std::quoted(each.fault) << std::quoted(each.device) << each.is_simulated << ' ' << each.calls.size();
    for (const auto& call : each.calls) {
      text << std::quoted(call.inputs) << call.error << ' ' << call.seconds.size() << ' ';
      for (const double seconds : call.seconds) {
        text << seconds << ' ';
      }
    }
  }
  return text.str();
}

Finding unpacked(std::istream& text) {
  Finding finding;
  size_t count = 0;
  text >> std::quoted(finding.fault) >> std::quoted(finding.device) >> finding.is_simulated >> count;
  finding.calls.resize(count);
  for (auto& call : finding.calls) {
    // Streams do not read "inf".
    std::string error;
    text >> std::quoted(call.inputs) >> error >> count;
    call.error = std::strtod(error.c_str(), nullptr);
    call.seconds.resize(count);
    for (double& seconds : call.seconds) {
      text >> seconds;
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
      reply = packed(work());
    } catch (const std::exception& error) {
      reply = packed(failed(count, error.what()));
    }
    // The runtime's static destructors race with the driver's.
    _exit(dprintf(ends[1], "%s\n", reply.c_str()) < 0);
  }
  close(ends[1]);
  std::stringstream reply;
  char piece[4096];
  for (ssize_t size; (size = read(ends[0], piece, sizeof piece)) > 0;) {
    reply.write(piece, size);
  }
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) {
    return failed(count, std::string("the runtime crashed: ") + strsignal(WTERMSIG(status)));
  }
  std::vector<Finding> findings;
  while (findings.size() < count) {
    findings.push_back(unpacked(reply));
  }
  return findings;
}

}  // namespace ptekit::check
