#include "simulator/driver.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "simulator/fault.h"
#include "simulator/module.h"
#include "simulator/tensor_map.h"

namespace jaxconv::simulator {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kMaxClusterBlocks = 8;
constexpr std::align_val_t kAllocationAlignment{256};

struct Function {
  const Program& program;
  int max_dynamic_shared_bytes;
};

struct Module {
  Source& source;
  std::map<std::string, Function> functions;
};

struct Process {
  std::mutex mutex;
  Settings settings;
  Counters counters;
  std::list<Module> modules;
  std::vector<Buffer> allocations;
  std::map<std::string, const Program*> substitutes;
} process;

thread_local const BorrowedBuffers* borrowed = nullptr;
thread_local std::string last_fault;

Settings current_settings() {
  if (borrowed) return borrowed->settings;
  std::lock_guard lock(process.mutex);
  return process.settings;
}

// Runs the body of a driver function, which returns `error` if the body throws.
CUresult guarded(CUresult error, auto body) noexcept {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const std::exception& exception) {
    last_fault = exception.what();
    return error;
  }
}

template <class T>
CUresult answer(T* result, std::type_identity_t<T> value) {
  *result = value;
  return CUDA_SUCCESS;
}

CUresult get_error_name(CUresult error, const char** name) {
  return answer(name, error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE"
                                                        : "a fault in the simulator");
}

CUresult get_name(char* name, int length, CUdevice) {
  snprintf(name, length, "Simulated sm_%d", current_settings().architecture);
  return CUDA_SUCCESS;
}

CUresult get_attribute(int* value, CUdevice_attribute attribute, CUdevice) {
  constexpr int kBusBits = 4000;  // Any width does; this one makes the memory clock whole.
  const cuda::Device device = posed_device();
  const std::pair<CUdevice_attribute, double> answers[] = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device.architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device.architecture % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device.multiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device.shared_bytes},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device.l2_bytes},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, device.clock_hertz / 1e3},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, kBusBits},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device.memory_bytes_per_second * 8 / kBusBits / 2e3}};
  for (const auto& [key, known] : answers) {
    if (key == attribute) return answer(value, known);
  }
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] { fail("unknown attribute ", int(attribute)); });
}

// Each posed device has one context, whose handle is its identifier.
CUresult get_context(CUcontext* context) {
  const Settings settings = current_settings();
  return answer(context,
                CUcontext(uint64_t(settings.architecture) << 32 | settings.multiprocessors));
}

CUresult load_module(CUmodule* module, const void* image) {
  return guarded(CUDA_ERROR_NO_BINARY_FOR_GPU, [&] {
    Source& source = Source::of(image, current_settings().architecture);
    std::lock_guard lock(process.mutex);
    *module = CUmodule(&process.modules.emplace_back(Module{source}));
  });
}

CUresult get_function(CUfunction* function, CUmodule handle, const char* name) {
  return guarded(CUDA_ERROR_INVALID_PTX, [&] {
    Module& module = *reinterpret_cast<Module*>(handle);
    const Program& program = module.source.kernel(name);
    const Function fresh{program, kDefaultSharedBytes - program.static_shared_bytes};
    std::lock_guard lock(process.mutex);
    *function = CUfunction(&module.functions.try_emplace(name, fresh).first->second);
  });
}

CUresult set_attribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    Function& function = *reinterpret_cast<Function*>(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      fail("unknown attribute ", int(attribute));
    }
    const int limit = posed_device().shared_bytes - function.program.static_shared_bytes;
    if (value > limit) {
      fail(function.program.name, " can have ", limit, " bytes of dynamic shared memory, not ",
           value);
    }
    function.max_dynamic_shared_bytes = value;
  });
}

CUresult store_map(CUtensorMap* result, auto encode) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    if (!chip_of(current_settings().architecture).has_tma) fail("tensor maps need sm_90");
    if (uint64_t(result) % 64) fail("tensor map: the map itself must be aligned to 64 bytes");
    const TensorMap map = encode();
    std::memset(result, 0, sizeof *result);
    std::memcpy(result, &map, sizeof map);
  });
}

CUresult encode_tiled_map(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                          void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                          const cuuint32_t* box, const cuuint32_t* steps, auto... options) {
  return store_map(result, [&] {
    return encode_tiled({type, rank, address, sizes, strides, steps, options...}, box);
  });
}

CUresult encode_im2col_map(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                           void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                           const int* lower, const int* upper, cuuint32_t channels,
                           cuuint32_t pixels, const cuuint32_t* steps, auto... options) {
  return store_map(result, [&] {
    return encode_im2col({type, rank, address, sizes, strides, steps, options...}, lower, upper,
                         channels, pixels);
  });
}

void apply(const CUlaunchAttribute& attribute, Launch& launch) {
  if (!chip_of(launch.settings.architecture).has_clusters)
    fail("launch attribute ", int(attribute.id), " needs sm_90");
  if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
    const auto& [x, y, z] = attribute.value.clusterDim;
    launch.cluster = {x, y, z};
  } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
    launch.overlaps_previous = attribute.value.programmaticStreamSerializationAllowed;
  } else {
    fail("unknown launch attribute ", int(attribute.id));
  }
}

void validate(const Launch& launch, const Function& function) {
  const Program& program = launch.program;
  auto require = [&](bool holds, const auto&... reason) {
    if (!holds) fail("cannot launch ", program.name, ": ", reason...);
  };
  for (int axis = 0; axis < 3; ++axis) {
    const uint32_t blocks = launch.grid[axis], cluster = launch.cluster[axis];
    require(blocks && blocks <= (axis ? UINT16_MAX : INT32_MAX), "a grid side of ", blocks);
    require(cluster && blocks % cluster == 0, "clusters of ", cluster, " do not divide ", blocks);
  }
  require(launch.threads() > 0 && launch.threads() <= program.max_threads, launch.threads(),
          " threads, where the limit is ", program.max_threads);
  require(launch.cluster_blocks() <= kMaxClusterBlocks, "a cluster of ", launch.cluster_blocks());
  require(program.cluster.value_or(launch.cluster) == launch.cluster, "it fixes another cluster");
  require(unsigned(launch.dynamic_shared_bytes) <= unsigned(function.max_dynamic_shared_bytes),
          launch.dynamic_shared_bytes, " bytes of dynamic shared memory, where the limit is ",
          function.max_dynamic_shared_bytes);
}

const Program& program_of(const Function& function) {
  std::lock_guard lock(process.mutex);
  const auto found = process.substitutes.find(function.program.name);
  return found == process.substitutes.end() ? function.program : *found->second;
}

CUresult launch_kernel(const CUlaunchConfig* config, CUfunction handle, void** parameters, void**) {
  return guarded(CUDA_ERROR_LAUNCH_FAILED, [&] {
    const Function& function = *reinterpret_cast<Function*>(handle);
    const Program& program = program_of(function);
    Launch launch{.program = program,
                  .settings = current_settings(),
                  .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                  .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
                  .cluster = program.cluster.value_or(Dim3{1, 1, 1}),
                  .dynamic_shared_bytes = int(config->sharedMemBytes),
                  .parameters = std::vector<uint8_t>(program.parameter_bytes)};
    for (const auto& attribute : std::span(config->attrs, config->numAttrs))
      apply(attribute, launch);
    validate(launch, function);
    for (const auto& [offset, bytes] : program.parameters) {
      std::memcpy(&launch.parameters[offset], *parameters++, bytes);
    }
    std::unique_lock lock(process.mutex);
    launch.buffers = borrowed ? borrowed->buffers : process.allocations;
    lock.unlock();
    launch.run();
    lock.lock();
    process.counters.add(launch.counters);
  });
}

CUresult allocate(CUdeviceptr* address, size_t bytes) {
  return guarded(CUDA_ERROR_OUT_OF_MEMORY, [&] {
    // The spare bytes keep an overrun out of the next allocation.
    void* memory = operator new(bytes + size_t(kAllocationAlignment), kAllocationAlignment);
    *address = CUdeviceptr(std::memset(memory, kPoison, bytes));
    std::lock_guard lock(process.mutex);
    process.allocations.push_back({"an allocation", *address, bytes, true});
  });
}

CUresult deallocate(CUdeviceptr address) {
  std::lock_guard lock(process.mutex);
  if (!std::erase_if(process.allocations,
                     [&](auto& buffer) { return buffer.address == address; })) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  operator delete(reinterpret_cast<void*>(address), kAllocationAlignment);
  return CUDA_SUCCESS;
}

CUresult copy(auto to, auto from, size_t bytes) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  return CUDA_SUCCESS;
}

CUresult succeed(auto...) { return CUDA_SUCCESS; }

// The cast checks each function against the driver's signature.
#define ENTRY(name, version, ...) \
  {#name, reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>(__VA_ARGS__))}

void* find_function(std::string_view name) {
  static const std::map<std::string_view, void*> functions = {
      ENTRY(cuInit, 2000, succeed),
      ENTRY(cuGetErrorName, 6000, get_error_name),
      ENTRY(cuDriverGetVersion, 2020, [](int* version) { return answer(version, CUDA_VERSION); }),
      ENTRY(cuDeviceGet, 2000, [](CUdevice* device, int) { return answer(device, 0); }),
      ENTRY(cuDeviceGetName, 2000, get_name),
      ENTRY(cuDeviceGetAttribute, 2000, get_attribute),
      ENTRY(cuDevicePrimaryCtxRetain, 7000, [](CUcontext* c, CUdevice) { return get_context(c); }),
      ENTRY(cuCtxSetCurrent, 4000, succeed),
      ENTRY(cuCtxGetCurrent, 4000, get_context),
      ENTRY(cuCtxGetId, 12000,
            [](CUcontext c, unsigned long long* id) { return answer(id, uint64_t(c)); }),
      ENTRY(cuCtxGetDevice, 2000, [](CUdevice* device) { return answer(device, 0); }),
      ENTRY(cuCtxSynchronize, 2000, succeed),
      ENTRY(cuModuleLoadData, 2000, load_module),
      ENTRY(cuModuleGetFunction, 2000, get_function),
      ENTRY(cuFuncSetAttribute, 9000, set_attribute),
      ENTRY(cuTensorMapEncodeTiled, 12000, encode_tiled_map),
      ENTRY(cuTensorMapEncodeIm2col, 12000, encode_im2col_map),
      ENTRY(cuLaunchKernelEx, 11060, launch_kernel),
      ENTRY(cuMemAlloc, 3020, allocate),
      ENTRY(cuMemFree, 3020, deallocate),
      ENTRY(cuMemcpyHtoD, 3020, copy),
      ENTRY(cuMemcpyDtoH, 3020, copy),
  };
  const auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

#undef ENTRY

}  // namespace

CUresult get_proc_address(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = find_function(name);
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

std::string take_fault() { return std::exchange(last_fault, {}); }

void configure(const Settings& settings) {
  chip_of(settings.architecture);
  if (settings.multiprocessors < 1 || settings.last_blocks < 0) {
    throw std::invalid_argument(
        join({"multiprocessors must be positive and last_blocks not negative, but they are ",
              settings.multiprocessors, " and ", settings.last_blocks}));
  }
  std::lock_guard lock(process.mutex);
  process.settings = settings;
}

cuda::Device posed_device() {
  const Settings settings = current_settings();
  cuda::Device device = chip_of(settings.architecture).device;
  device.multiprocessors = settings.multiprocessors;
  return device;
}

void substitute_kernels(const std::map<std::string, std::string>& ptx) {
  std::map<std::string, const Program*> programs;
  for (const auto& [name, text] : ptx) {
    programs[name] = &Source::of(text.c_str(), current_settings().architecture).kernel(name);
  }
  std::lock_guard lock(process.mutex);
  process.substitutes = programs;
}

Counters counters() {
  std::lock_guard lock(process.mutex);
  return process.counters;
}

void reset_counters() {
  std::lock_guard lock(process.mutex);
  process.counters = {};
}

BorrowedBuffers::BorrowedBuffers(std::vector<Buffer> buffers)
    : buffers(std::move(buffers)), settings(current_settings()) {
  borrowed = this;
}

BorrowedBuffers::~BorrowedBuffers() { borrowed = nullptr; }

}  // namespace jaxconv::simulator
