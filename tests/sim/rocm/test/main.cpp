// Runs each test of the current release in a process of its own.
#include <sys/resource.h>

#include "check.h"

static bool passes(const Test &test) {
  int log[2];
  OK(pipe(log));
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(log[1], STDERR_FILENO);
    alarm(60);
    test.body();
    _exit(0);
  }
  close(log[1]);
  std::string said;
  for (char letter; read(log[0], &letter, 1) == 1;) said += letter;
  close(log[0]);
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  bool ended_right = test.signal ? WIFSIGNALED(status) && WTERMSIG(status) == test.signal : status == 0;
  if (ended_right && said.find(test.last_words) != said.npos) return true;
  fprintf(stderr, "FAILED %s, with wait status %#x\n%s", test.name, status, said.c_str());
  return false;
}

int main() {
  int ran = 0, failed = 0;
  for (const Test &test : tests) {
    if (release() < test.first_release) continue;
    ran++;
    failed += !passes(test);
  }
  printf("ROCm %d: %d passed, %d failed\n", release(), ran - failed, failed);
  return failed != 0;
}
