// The part of a kernel call that is too slow in Python: reading tensors, and filling in a launch.
// Tensors are read through DLPack's C exchange API, so this needs neither torch nor CUDA to build.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace {

// DLTensor and DLPackExchangeAPI, of DLPack 1.
struct Tensor {
  uint64_t data;
  int32_t device_type, device, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct Exchange {
  uint32_t major, minor;
  const void *previous, *allocate, *to_managed, *from_managed;
  int (*view)(PyObject*, Tensor*);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};
constexpr int32_t kCuda = 2;

// CUlaunchAttribute and CUlaunchConfig.
struct Attribute {
  int64_t id;
  int32_t value[16];
};
struct Config {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const Attribute* attributes;
  uint32_t num_attributes;
};
// Programmatic dependent launch: see `wait_for_previous_kernel` in csrc/ptx.h.
constexpr Attribute kEarlyStart{6, {1}};

constexpr size_t kMaxTensors = 12, kMaxAxes = 5, kMaxParams = 64, kMaxMaps = 2;

PyTypeObject* tensor_type;
const Exchange* exchange;

void use_tensor_type(nb::type_object type) {
  const auto* api = static_cast<const Exchange*>(
      PyCapsule_GetPointer(type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  if (!api) throw nb::python_error();
  if (api->major != 1 || !api->view)
    throw std::runtime_error("torch has an unknown DLPack version");
  exchange = api;
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

bool view(nb::handle object, Tensor& tensor) {
  if (!tensor_type || !PyObject_TypeCheck(object.ptr(), tensor_type)) return false;
  if (exchange->view(object.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

nb::object signature(nb::tuple tensors, size_t data_from) {
  int64_t words[kMaxTensors * (2 + 2 * kMaxAxes) + 1], *end = words;
  uint64_t address_bits = 16;
  if (tensors.size() > kMaxTensors) return nb::none();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].is_none()) {
      *end++ = -1;
      continue;
    }
    Tensor t;
    if (!view(tensors[i], t) || size_t(t.ndim) > kMaxAxes) return nb::none();
    *end++ = int64_t(t.device_type) << 32 | uint32_t(t.device);
    *end++ = int64_t(t.ndim) << 32 | t.dtype;
    for (int axis = 0; axis < t.ndim; ++axis) *end++ = t.shape[axis], *end++ = t.strides[axis];
    if (i >= data_from) address_bits |= t.data + t.byte_offset;
  }
  *end++ = address_bits & -address_bits;
  return nb::bytes(words, sizeof(int64_t) * (end - words));
}

class Launch {
 public:
  using Address = std::pair<size_t, int64_t>;  // which tensor, and how many bytes into it
  using MapWords = std::array<uint64_t, 16>;   // a CUtensorMap
  using Map = std::pair<size_t, MapWords>;     // which of the addresses it is to start at
  using EntryPoint = std::function<uintptr_t(const char*)>;  // finds a function of the driver

  Launch(const EntryPoint& entry_point, uintptr_t context, uintptr_t function, uint32_t blocks,
         uint32_t threads, uint32_t shared_bytes, bool early_start, std::vector<Address> addresses,
         std::vector<int64_t> constants, std::vector<Map> maps)
      : context_(context),
        function_(function),
        config_{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, nullptr, &kEarlyStart, early_start},
        addresses_(std::move(addresses)),
        constants_(std::move(constants)),
        maps_(std::move(maps)) {
    const auto find = [&](auto*& pointer, const char* name) {
      pointer = reinterpret_cast<decltype(+pointer)>(entry_point(name));
    };
    find(launch_, "cuLaunchKernelEx");
    if (!maps_.empty()) find(move_map_, "cuTensorMapReplaceAddress");
    find(get_context_, "cuCtxGetCurrent");
    find(push_context_, "cuCtxPushCurrent_v2");
    find(pop_context_, "cuCtxPopCurrent_v2");
  }

  void run(nb::tuple tensors, nb::tuple floats) const {
    if (addresses_.size() + floats.size() + constants_.size() > kMaxParams ||
        maps_.size() > kMaxMaps) {
      throw std::length_error("too many kernel arguments");
    }
    int64_t params[kMaxParams], *next = params;
    Tensor t{};
    for (const auto& [index, offset] : addresses_) {
      if (index < tensors.size() && tensors[index].is_none()) {
        *next++ = 0;
        continue;
      }
      if (index >= tensors.size() || !view(tensors[index], t)) {
        throw nb::value_error("kernels take only dense tensors that have memory of their own");
      }
      *next++ = t.data + t.byte_offset + offset;
    }
    for (nb::handle number : floats) {
      const double value = nb::cast<double>(number);
      std::memcpy(next++, &value, sizeof value);
    }
    std::copy(constants_.begin(), constants_.end(), next);

    Config config = config_;
    if (t.device_type == kCuda && exchange->current_stream(kCuda, t.device, &config.stream)) {
      throw nb::python_error();
    }
    nb::gil_scoped_release unlocked;  // a launch blocks when the device's queue is full
    if (const int status = launch(config, params)) {
      throw std::runtime_error("a kernel launch failed with CUDA error " + std::to_string(status));
    }
  }

 private:
  int launch(const Config& config, int64_t* params) const {
    uintptr_t current = 0;
    get_context_(&current);
    if (current == context_) return launch_in_context(config, params);
    // Another GPU is current, or on this thread none is yet.
    if (const int status = push_context_(context_)) return status;
    const int status = launch_in_context(config, params);
    pop_context_(&current);
    return status;
  }

  int launch_in_context(const Config& config, int64_t* params) const {
    alignas(128) MapWords maps[kMaxMaps];
    void* arguments[1 + kMaxMaps] = {params};
    for (size_t i = 0; i < maps_.size(); ++i) {
      arguments[1 + i] = &(maps[i] = maps_[i].second);
      if (const int status = move_map_(&maps[i], params[maps_[i].first])) return status;
    }
    return launch_(&config, function_, arguments, nullptr);
  }

  int (*move_map_)(MapWords*, uintptr_t) = nullptr;
  int (*launch_)(const Config*, uintptr_t, void**, void**);
  int (*get_context_)(uintptr_t*);
  int (*push_context_)(uintptr_t);
  int (*pop_context_)(uintptr_t*);
  uintptr_t context_, function_;
  Config config_;
  std::vector<Address> addresses_;
  std::vector<int64_t> constants_;
  std::vector<Map> maps_;
};

}  // namespace

NB_MODULE(_launcher, m) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // torch's operator registry keeps plans to the end
  m.def("use_tensor_type", &use_tensor_type, "Call once, before the rest.");
  m.def("signature", &signature,
        nb::sig("def signature(tensors: tuple[object, ...], data_from: int, /) -> bytes | None"),
        "Encode shapes, strides, dtypes, devices, and the alignment of `tensors[data_from:]`.\n\n"
        "None if one is neither None nor a dense tensor of up to five axes.");
  nb::class_<Launch>(m, "Launch")
      .def(nb::init<Launch::EntryPoint, uintptr_t, uintptr_t, uint32_t, uint32_t, uint32_t, bool,
                    std::vector<Launch::Address>, std::vector<int64_t>, std::vector<Launch::Map>>(),
           "entry_point"_a, "context"_a, "function"_a, "blocks"_a, "threads"_a, "shared_bytes"_a,
           "early_start"_a, "addresses"_a, "constants"_a, "maps"_a)
      .def("run", &Launch::run,
           nb::sig(
               "def run(self, tensors: tuple[object, ...], floats: tuple[float, ...], /) -> None"),
           "Launch on torch's current stream, with one struct and then the tensor maps.\n\n"
           "The struct has the addresses, of which None's is null, the floats and the constants.");
}
