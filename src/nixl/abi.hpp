// Our own declarations of the records and virtual slots through which NIXL calls a backend.
// They hold for NIXL 1.0 to 1.5 with libstdc++'s C++11 strings. Only the layouts matter, not the names.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace slingrail::abi {

enum Status : int32_t {
  in_progress = 1,
  success = 0,
  invalid_parameter = -2,
  backend_error = -3,
  not_supported = -9,
};

enum Memory : int32_t { dram = 0, vram = 1 };
enum Operation : int32_t { read = 0, write = 1 };

using Parameters = std::unordered_map<std::string, std::string>;
using Notifications = std::vector<std::pair<std::string, std::string>>;

struct Init {
  std::string agent;
  std::string backend;
  Parameters *parameters;
  bool progress_thread;
  uint64_t progress_delay;
  int32_t sync_mode;
  bool telemetry;
};

struct Registration {
  uintptr_t address;
  size_t len;
  uint64_t device;
  std::string blob;
};

struct Descriptor {
  uintptr_t address;
  size_t len;
  uint64_t device;
  void *metadata;
};

struct DescriptorList {
  const void *virtual_table;
  Memory memory;
  std::vector<Descriptor> descriptors;
};

struct Options {
  std::string notification;
  bool has_notification;
  std::string custom;
};

// The agent reads some of these fields directly.
struct EngineFields {
  std::string backend;
  Parameters parameters;
  std::vector<char> telemetry_events;
  std::mutex telemetry_mutex;
  bool init_failed;
  std::string agent;
  bool telemetry;
};

// The methods are in the order of NIXL's vtable slots.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual bool supportsRemote() const = 0;
  virtual bool supportsLocal() const = 0;
  virtual bool supportsNotif() const = 0;
  virtual std::vector<Memory> getSupportedMems() const = 0;
  virtual Status registerMem(const Registration &, const Memory &, void *&metadata) = 0;
  virtual Status deregisterMem(void *metadata) = 0;
  virtual Status connect(const std::string &agent) = 0;
  virtual Status disconnect(const std::string &agent) = 0;
  virtual Status unloadMD(void *metadata) = 0;
  virtual Status prepXfer(const Operation &, const DescriptorList &local, const DescriptorList &remote,
                          const std::string &agent, void *&request, const Options *) const = 0;
  virtual Status postXfer(const Operation &, const DescriptorList &local, const DescriptorList &remote,
                          const std::string &agent, void *&request, const Options *) const = 0;
  virtual Status checkXfer(void *request) const = 0;
  virtual Status releaseReqH(void *request) const = 0;
  virtual Status prepRemoteMemView() const { return not_supported; }
  virtual Status prepLocalMemView() const { return not_supported; }
  virtual void releaseMemView() const {}
  virtual Status getPublicData(const void *metadata, std::string &blob) const = 0;
  virtual Status getConnInfo(std::string &blob) const = 0;
  virtual Status loadRemoteConnInfo(const std::string &agent, const std::string &blob) = 0;
  virtual Status loadRemoteMD(const Registration &, const Memory &, const std::string &agent, void *&metadata) = 0;
  virtual Status loadLocalMD(void *local, void *&metadata) = 0;
  virtual Status getNotifs(Notifications &) = 0;
  virtual Status genNotif(const std::string &agent, const std::string &message) const = 0;
  virtual Status queryMem() const { return not_supported; }
  virtual Status estimateXferCost(const Operation &, const DescriptorList &local, const DescriptorList &remote,
                                  const std::string &agent, void *const &request,
                                  std::chrono::microseconds &duration, std::chrono::microseconds &margin,
                                  int32_t &method, const void *options) const = 0;

  EngineFields fields{};
};

struct Plugin {
  int api_version;
  Engine *(*create)(const Init *);
  void (*destroy)(Engine *);
  const char *(*name)();
  const char *(*version)();
  Parameters (*default_options)();
  std::vector<Memory> (*memory_types)();
};

static_assert(sizeof(std::string) == 32, "NIXL uses libstdc++'s C++11 strings");
static_assert(sizeof(Descriptor) == 32);

}  // namespace slingrail::abi
