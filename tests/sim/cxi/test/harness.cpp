#include "harness.hpp"

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

namespace {

constexpr unsigned timeout_seconds = 30;
constexpr int skipped_status = 77;

struct Test {
  const char *name;
  int rule;
  void (*body)();
};

std::vector<Test> &tests() {
  static std::vector<Test> all;
  return all;
}

int run_alone(const Test &test, std::string &output) {
  int ends[2];
  OK(pipe(ends));
  fflush(stdout);
  pid_t child = fork();
  CHECK(child >= 0);
  if (!child) {
    dup2(ends[1], STDERR_FILENO);
    alarm(2 * timeout_seconds);
    test.body();
    fflush(stdout);
    _exit(0);
  }
  close(ends[1]);
  char text[4096];
  for (ssize_t length; (length = read(ends[0], text, sizeof text)) > 0;) output.append(text, length);
  close(ends[0]);
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  return status;
}

} // namespace

bool add_test(const char *name, int rule, void (*body)()) { return tests().push_back({name, rule, body}), true; }

void expect_equal(int64_t got, int64_t wanted, const char *text, const char *file, int line) {
  if (got == wanted) return;
  fprintf(stderr, "%s:%d: %s is %ld, not %ld\n", file, line, text, got, wanted);
  _exit(1);
}

void skip(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  _exit(skipped_status);
}

double seconds() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
void sleep_ms(unsigned milliseconds) { usleep(1000 * milliseconds); }

bool eventually(const std::function<bool()> &condition) {
  for (double end = seconds() + timeout_seconds; seconds() < end; usleep(50))
    if (condition()) return true;
  return false;
}

pid_t start(const std::function<void()> &body) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body();
  for (;;) pause();
}

pid_t spawn(const std::function<void()> &body) {
  volatile bool &ready = shared<bool>();
  pid_t child = start([&] {
    body();
    ready = true;
  });
  CHECK(eventually([&] { return ready || waitpid(child, nullptr, WNOHANG) == child; }) && ready);
  return child;
}

void kill_child(pid_t child) {
  OK(kill(child, SIGKILL));
  EQUAL(waitpid(child, nullptr, 0), child);
}

char *pages(size_t length) {
  void *memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  return static_cast<char *>(memory);
}

// Runs the tests whose names start with the argument. Those named bench_ run only when asked for.
int main(int count, char **arguments) {
  rlimit no_cores{};
  setrlimit(RLIMIT_CORE, &no_cores);
  unsigned passed = 0, failed = 0, skipped = 0;
  for (const Test &test : tests()) {
    std::string name = test.name, output;
    if (count > 1 ? !name.starts_with(arguments[1]) : name.starts_with("bench_")) continue;
    int status = run_alone(test, output);
    bool caught = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT &&
                  output.find("rule " + std::to_string(test.rule) + " broken") != output.npos;
    if (test.rule ? caught : status == 0) {
      passed++;
    } else if (WIFEXITED(status) && WEXITSTATUS(status) == skipped_status) {
      skipped++;
      printf("skipped %s: %s", test.name, output.c_str());
    } else {
      failed++;
      printf("FAILED %s (wait status %d%s)\n%s", test.name, status, test.rule ? ", not caught" : "", output.c_str());
    }
  }
  printf("%u passed, %u failed, %u skipped\n", passed, failed, skipped);
  return failed || !(passed + skipped) || (skipped && getenv("CI"));
}
