// Preloaded: shows the simulated NICs in /sys/class/cxi, on a machine that has no such directory.
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <dirent.h>
#include <dlfcn.h>

extern "C" DIR *opendir(const char *path) {
  static auto real = reinterpret_cast<DIR *(*)(const char *)>(dlsym(RTLD_NEXT, "opendir"));
  DIR *opened = real(path);
  const char *nics = !opened && errno == ENOENT && !strcmp(path, "/sys/class/cxi") ? getenv("SIM_CXI_SYSFS") : nullptr;
  return nics ? real(nics) : opened;
}
