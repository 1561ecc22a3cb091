// Stands in for libnvidia-ml.so.1. Each call reads its answer from a file under $FAKE_NVML:
// `driver`, `count`, or `<handle>.<property>`. A missing file gives NVML's "not supported", and
// one that starts with `!` gives the error code that follows.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {
constexpr int NOT_SUPPORTED = 3, NOT_FOUND = 6;
using Handle = uintptr_t;  // a card's is 100 * (index + 1); its slices' follow it

int read(const std::string& name, std::string& text) {
  std::ifstream file(std::string(getenv("FAKE_NVML")) + "/" + name);
  if (!std::getline(file, text)) return NOT_SUPPORTED;
  return text[0] == '!' ? atoi(text.c_str() + 1) : 0;
}

template <typename... Out>
int scan(const std::string& name, const char* format, Out... out) {
  std::string text;
  int error = read(name, text);
  if (!error) sscanf(text.c_str(), format, out...);
  return error;
}

std::string of(Handle handle, const char* property) {
  return std::to_string(handle) + "." + property;
}
}  // namespace

extern "C" {
int nvmlInitWithFlags(unsigned) { return scan("driver", "%*s"); }
const char* nvmlErrorString(int) { return "an error"; }
int nvmlSystemGetDriverVersion(char* text, unsigned) { return scan("driver", "%s", text); }
int nvmlSystemGetCudaDriverVersion(int* version) { return scan("driver", "%*s %d", version); }
int nvmlDeviceGetCount_v2(unsigned* count) { return scan("count", "%u", count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  *handle = 100 * (index + 1);
  return scan(of(*handle, "uuid"), "%*s");
}
int nvmlDeviceGetMaxMigDeviceCount(Handle, unsigned* count) { return *count = 7, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle card, unsigned index, Handle* handle) {
  *handle = card + index + 1;
  return scan(of(*handle, "uuid"), "%*s") ? NOT_FOUND : 0;
}
int nvmlDeviceGetMigMode(Handle card, unsigned* now, unsigned* pending) {
  return scan(of(card, "mig"), "%u %u", now, pending);
}
int nvmlDeviceGetUUID(Handle h, char* text, unsigned) { return scan(of(h, "uuid"), "%s", text); }
int nvmlDeviceGetName(Handle h, char* text, unsigned) { return scan(of(h, "name"), "%[^\n]", text); }
int nvmlDeviceGetCudaComputeCapability(Handle h, int* major, int* minor) {
  return scan(of(h, "capability"), "%d %d", major, minor);
}
int nvmlDeviceGetMemoryInfo(Handle h, unsigned long long* memory) {  // total, free, used
  return scan(of(h, "memory"), "%llu %llu %llu", memory, memory + 1, memory + 2);
}
int nvmlDeviceGetUtilizationRates(Handle h, unsigned* rates) {  // kernels, memory
  return scan(of(h, "load"), "%u %u", rates, rates + 1);
}
}
