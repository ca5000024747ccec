// A DPU for Debian's VART, which reaches hardware through three factories. This library is preloaded and replaces
// them, so that sessions, allocation, copying and the fingerprint check are all AMD's own code.
//
// Device memory is a file in the folder TEST_DPU_HOME, in which an offset is a physical address. Each call of the DPU
// is a request on the socket in that folder, whose other end (tests/ship/vart_board.py) simulates the code.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <xir/buffer_object.hpp>
#include <xir/device_memory.hpp>
#include <xir/dpu_controller.hpp>

namespace {

uint64_t setting(const char* name) { return strtoull(getenv(name), nullptr, 0); }

void require(bool holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "test DPU: %s\n", problem);
  abort();
}

std::string in_home(const std::string& name) { return getenv("TEST_DPU_HOME") + ("/" + name); }

int memory_file() {
  static const int file = open(in_home(std::to_string(getpid())).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  return file;
}

struct Memory : xir::DeviceMemory {
  const int file = memory_file();
  bool upload(const void* data, uint64_t at, size_t size) override { return pwrite(file, data, size, at) >= 0; }
  bool download(void* data, uint64_t at, size_t size) override { return pread(file, data, size, at) >= 0; }
};

std::mutex table_lock;
std::map<uint64_t, size_t>& sizes = *new std::map<uint64_t, size_t>;  // Buffers may outlive static destructors.
uint64_t next_address = 4096, taken = 0;

// The CPU's copy is apart from the device's, and both start as garbage, so that a missing sync shows.
class Buffer : public xir::BufferObject {
 public:
  explicit Buffer(size_t size) : cached(size, 0x5a) {
    std::lock_guard guard(table_lock);
    require((taken += size) <= setting("TEST_DPU_CMA"), "out of contiguous memory");
    address = next_address;
    next_address += (size + 4095) / 4096 * 4096;
    sizes[address] = size;
    memory.upload(std::string(size, 0x37).data(), address, size);
  }
  ~Buffer() override {
    std::lock_guard guard(table_lock);
    taken -= cached.size();
    sizes.erase(address);
  }
  size_t size() override { return cached.size(); }
  void* data_w() override { return cached.data(); }
  const void* data_r() const override { return cached.data(); }
  uint64_t phy(size_t offset) override { return address + offset; }
  void sync_for_read(uint64_t offset, size_t size) override { memory.download(at(offset, size), phy(offset), size); }
  void sync_for_write(uint64_t offset, size_t size) override { memory.upload(at(offset, size), phy(offset), size); }
  void copy_from_host(const void* data, size_t size, size_t offset) override {
    memcpy(at(offset, size), data, size);
    sync_for_write(offset, size);
  }
  void copy_to_host(void* data, size_t size, size_t offset) override {
    sync_for_read(offset, size);
    memcpy(data, at(offset, size), size);
  }

 private:
  char* at(size_t offset, size_t size) {
    require(offset + size <= cached.size(), "an access outside a buffer");
    return cached.data() + offset;
  }
  std::vector<char> cached;
  Memory memory;
  uint64_t address;
};

struct Controller : xir::DpuController {
  size_t get_num_of_dpus() const override { return setting("TEST_DPU_CORES"); }
  size_t get_device_id(size_t) const override { return 0; }
  size_t get_core_id(size_t core) const override { return core; }
  uint64_t get_fingerprint(size_t) const override { return setting("TEST_DPU_FINGERPRINT"); }

  // The request is the process, the core, and the address and size of the code and of each region.
  void run(size_t core, const uint64_t code, const std::vector<uint64_t>& regions) override {
    std::ostringstream request;
    {
      std::lock_guard guard(table_lock);
      request << getpid() << ' ' << core << ' ' << code << ' ' << sizes.at(code);
      for (auto base : regions) request << ' ' << base << ' ' << (sizes.count(base) ? sizes[base] : 0);
    }
    const int link = socket(AF_UNIX, SOCK_STREAM, 0);
    sockaddr_un server{AF_UNIX};
    in_home("socket").copy(server.sun_path, sizeof server.sun_path - 1);
    require(connect(link, reinterpret_cast<sockaddr*>(&server), sizeof server) == 0, "no simulator");
    char answer;
    dprintf(link, "%s\n", request.str().c_str());
    require(read(link, &answer, 1) == 1, "timeout");  // On a board, too, VART then aborts.
    close(link);
  }
};

}  // namespace

std::unique_ptr<xir::BufferObject> xir::BufferObject::create(size_t size, size_t, const std::string&) {
  return std::make_unique<Buffer>(size);
}

std::unique_ptr<xir::DeviceMemory> xir::DeviceMemory::create(size_t) { return std::make_unique<Memory>(); }

std::shared_ptr<xir::DpuController> xir::DpuController::get_instance() {
  static auto controller = std::make_shared<Controller>();
  return controller;
}
