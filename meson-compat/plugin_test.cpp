// Loads the plugin as NIXL does, and has an engine write to itself.
#include <dlfcn.h>

#include <cstdlib>
#include <iostream>

#include "../src/nixl/abi.hpp"

using namespace slingrail::abi;

namespace {

void require(bool condition, const char *complaint) {
  if (condition) return;
  std::cerr << complaint << '\n';
  std::exit(1);
}

}  // namespace

int main(int count, char **arguments) {
  require(count == 2, "usage: plugin-test PLUGIN");
  void *library = dlopen(realpath(arguments[1], nullptr), RTLD_NOW | RTLD_LOCAL);
  require(library, dlerror());
  const auto init = reinterpret_cast<const Plugin *(*)()>(dlsym(library, "nixl_plugin_init"));
  require(init, "it is not a NIXL plugin");
  const Plugin &plugin = *init();

  const std::string self = "self";
  Parameters parameters{{"provider", "shm"}};
  const Init settings{self, plugin.name(), &parameters, false, 0, 0, false};
  Engine *engine = plugin.create(&settings);
  require(engine && !engine->fields.init_failed, "cannot create an engine");
  require(engine->connect(self) == success, "cannot connect");

  char memory[] = "keys....";
  const auto address = reinterpret_cast<uintptr_t>(memory);
  void *local = nullptr, *remote = nullptr, *request = nullptr;
  require(engine->registerMem({address, sizeof memory, 0, ""}, dram, local) == success, "cannot register");
  require(engine->loadLocalMD(local, remote) == success, "cannot load the region");
  const DescriptorList from{nullptr, dram, {{address, 4, 0, local}}};
  const DescriptorList to{nullptr, dram, {{address + 4, 4, 0, remote}}};
  require(engine->prepXfer(Operation::write, from, to, self, request, nullptr) == success, "cannot prepare");
  Status status = engine->postXfer(Operation::write, from, to, self, request, nullptr);
  while (status == in_progress) status = engine->checkXfer(request);
  require(status == success && std::string(memory) == "keyskeys", "the bytes did not arrive");

  engine->releaseReqH(request);
  engine->unloadMD(remote);
  engine->deregisterMem(local);
  plugin.destroy(engine);
}
