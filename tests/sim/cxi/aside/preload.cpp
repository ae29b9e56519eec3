// Preloaded: leads the calls that open files to those of the simulated node.
#include "preload.hpp"

#include <cstdarg>
#include <cstring>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>

extern "C" DIR *opendir(const char *path) {
  static auto real = reinterpret_cast<DIR *(*)(const char *)>(dlsym(RTLD_NEXT, "opendir"));
  char file[PATH_MAX];
  return real(find_in_sysfs(path, file) ? file : path);
}

extern "C" int open64(const char *path, int flags, ...) {
  static auto real = reinterpret_cast<int (*)(const char *, int, ...)>(dlsym(RTLD_NEXT, "open64"));
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (!strcmp(path, "/proc/sys/kernel/random/boot_id")) return open_boot_id();
  char file[PATH_MAX];
  return real(find_in_sysfs(path, file) ? file : path, flags, mode);
}
