// Gives each simulated node a boot id of its own, as separate machines have.
#include "preload.hpp"

#include <cstdio>
#include <cstdlib>
#include <sys/mman.h>
#include <unistd.h>

int open_boot_id() {
  const char *node = getenv("SIM_CXI_NODE");
  int file = memfd_create("boot_id", MFD_CLOEXEC);
  if (file < 0) return file;
  dprintf(file, "00000000-0000-4000-8000-%012d\n", node ? atoi(node) : 0);
  lseek(file, 0, SEEK_SET);
  return file;
}
