// Makes a run's shared memory, prints its id, and keeps it for as long as the given process lives.
// The segment is marked for removal from the start, so nothing remains however the run ends.
#include "../run.hpp"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <poll.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **arguments) {
  if (count != 2) return fputs("usage: keeper PID\n", stderr), 2;
  pid_t owner = atoi(arguments[1]);
  int id = shmget(IPC_PRIVATE, sizeof(cxi::Run), IPC_CREAT | SHM_NORESERVE | 0600);
  if (id < 0) return perror("simulated cxi: shmget"), 1;
  bool attached = shmat(id, nullptr, 0) != reinterpret_cast<void *>(-1);
  shmctl(id, IPC_RMID, nullptr);
  if (!attached) return perror("simulated cxi: shmat"), 1;

  pid_t child = fork();
  if (child < 0) return perror("simulated cxi: fork"), 1;
  if (child > 0) return printf("%d\n", id), 0;

  setsid();
  closefrom(0);
  pollfd ended{int(syscall(SYS_pidfd_open, owner, 0)), POLLIN, 0};
  while (kill(owner, 0) == 0 && poll(&ended, 1, 1000) <= 0) {}
}
