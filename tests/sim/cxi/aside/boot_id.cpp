// Preloaded: gives each simulated node a boot id of its own, as separate machines have.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

extern "C" int open64(const char *path, int flags, ...) {
  static auto real = reinterpret_cast<int (*)(const char *, int, ...)>(dlsym(RTLD_NEXT, "open64"));
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (strcmp(path, "/proc/sys/kernel/random/boot_id")) return real(path, flags, mode);

  const char *node = getenv("SIM_CXI_NODE");
  int file = memfd_create("boot_id", MFD_CLOEXEC);
  if (file < 0) return file;
  dprintf(file, "00000000-0000-4000-8000-%012d\n", node ? atoi(node) : 0);
  lseek(file, 0, SEEK_SET);
  return file;
}
