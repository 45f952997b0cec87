// CUDA devices for a CPU build of torch. Their tensors are ordinary ones whose memory is the host's,
// and each of their kernels is the CPU's, run on a second view of that memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>

using namespace c10;
using at::Tensor;

// Python reads and sets these, as `stand_in.State`.
extern "C" {
struct {
  std::atomic<int64_t> devices, refuses_waits, refusals, transfers, allocated, peak;
  std::atomic<uint64_t> contexts;          // a bit for each device on which CUDA would have made one
  std::atomic<uint64_t> impatient_thread;  // may not even wait for an event
} state;
}

namespace {

constexpr int MOST_DEVICES = 8;
thread_local DeviceIndex current_index = 0;

Device gpu() { return Device(kCUDA, current_index); }
void make_context() { state.contexts |= 1 << current_index; }

// Memory

struct Allocation {
  DataPtr memory;
  int64_t bytes;
};

DataPtr to_device(DataPtr memory, int64_t bytes) {
  state.peak = std::max<int64_t>(state.peak, state.allocated += bytes);
  make_context();
  void* address = memory.get();
  auto release = [](void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    state.allocated -= allocation->bytes;
  };
  return {address, new Allocation{std::move(memory), bytes}, release, gpu()};
}

struct GpuAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    return to_device(GetCPUAllocator()->allocate(bytes), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

std::mutex pinned_lock;
auto& pinned = *new std::set<const void*>;

struct PinnedAllocator : GpuAllocator {
  DataPtr allocate(size_t bytes) override {
    auto release = [](void* address) {
      std::lock_guard lock(pinned_lock);
      pinned.erase(address);
      std::free(address);
    };
    void* address = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    std::lock_guard lock(pinned_lock);
    pinned.insert(address);
    return {address, address, release, Device(kCPU)};
  }
} pinned_allocator;

void lay_out(const Tensor& tensor, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  bool was_allowed = impl->allow_tensor_metadata_change();
  impl->set_allow_tensor_metadata_change(true);
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->set_allow_tensor_metadata_change(was_allowed);
}

Tensor view_of(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  // A view of an ordinary tensor stays ordinary in inference mode.
  std::optional<InferenceMode> mode;
  if (InferenceMode::is_enabled() != like.is_inference()) mode.emplace(like.is_inference());
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  lay_out(view, like);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

template <class Convert>
IValue map_leaves(const IValue& value, const Convert& convert) {
  if (!value.isList()) return convert(value);
  impl::GenericList converted(value.toList().elementType());
  for (const IValue& item : value.toListRef()) converted.push_back(map_leaves(item, convert));
  return converted;
}

// The host's views of one call's arguments. What shares memory on one side does on the other.
class HostViews {
  std::vector<std::pair<Storage, Storage>> storages;  // the device's, then the host's
  std::vector<std::pair<Tensor, Tensor>> tensors;

  static void drop(void* storage) { delete static_cast<Storage*>(storage); }

 public:
  Storage host(const Storage& given) {
    for (auto& [theirs, ours] : storages)
      if (theirs.is_alias_of(given)) return ours;
    DataPtr lent(const_cast<void*>(given.data()), new Storage(given), drop, Device(kCPU));
    Storage view({}, given.nbytes(), std::move(lent), GetCPUAllocator(), given.resizable());
    return storages.emplace_back(given, view).second;
  }

  Tensor host(const Tensor& given) {
    if (!given.defined() || !given.is_cuda()) return given;
    for (auto& [theirs, ours] : tensors)
      if (theirs.is_same(given)) return ours;
    return tensors.emplace_back(given, view_of(host(given.storage()), given)).second;
  }

  Storage device(const Storage& made) {
    for (auto& [theirs, ours] : storages)
      if (ours.is_alias_of(made)) return theirs;
    DataPtr kept(made.mutable_data(), new Storage(made), drop, Device(kCPU));
    Storage moved({}, made.nbytes(), to_device(std::move(kept), made.nbytes()), &allocator, true);
    return storages.emplace_back(moved, made).first;
  }

  Tensor device(const Tensor& made) {
    if (!made.defined()) return made;
    for (auto& [theirs, ours] : tensors)
      if (ours.is_same(made)) return theirs;
    return view_of(device(made.storage()), made);
  }

  // A kernel may have resized its arguments, or given them other memory.
  void write_back() {
    for (auto& [theirs, ours] : storages) {
      if (ours.data() == theirs.data()) continue;
      DataPtr kept(ours.mutable_data(), new Storage(ours), drop, Device(kCPU));
      theirs.set_data_ptr_noswap(to_device(std::move(kept), ours.nbytes()));
      theirs.set_nbytes(ours.nbytes());
    }
    for (auto& [theirs, ours] : tensors) {
      if (Storage storage = device(ours.storage()); !storage.is_alias_of(theirs.storage()))
        theirs.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (theirs.sizes() != ours.sizes() || theirs.strides() != ours.strides() ||
          theirs.storage_offset() != ours.storage_offset())
        lay_out(theirs, ours);
    }
  }
};

// Waiting. Kernels run at once, but a copy to the host arrives only when somebody waits for it.

struct Copy {
  Tensor target, values;
};
std::mutex queue_lock;
auto& in_flight = *new std::deque<Copy>;  // never freed, as Python is gone by then
std::atomic<int64_t> arrived = 0, launches = 0;

int64_t copies_sent() {
  std::lock_guard lock(queue_lock);
  return arrived + in_flight.size();
}

void deliver(int64_t until = INT64_MAX) {
  std::vector<Copy> done;  // freed outside the lock, since that may need the GIL
  std::lock_guard lock(queue_lock);
  impl::ExcludeDispatchKeyGuard unseen(DispatchKeySet(DispatchKey::Python) |
                                       DispatchKeySet(DispatchKey::PythonTLSSnapshot) |
                                       autograd_dispatch_keyset_with_ADInplaceOrView);
  for (; arrived < until && !in_flight.empty(); ++arrived, in_flight.pop_front()) {
    Copy& copy = done.emplace_back(std::move(in_flight.front()));
    copy.target.copy_(copy.values);
  }
}

void refuse(const std::string& what) {
  ++state.refusals;
  TORCH_CHECK(false, what, " would wait for the device");
}

void wait_for_device(const std::string& what) {
  if (state.refuses_waits) refuse(what);
  deliver();
}

// Kernels

bool holds(const IValue& value, bool (*test)(const Tensor&)) {
  if (value.isTensor()) return value.toTensor().defined() && test(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef())
      if (holds(item, test)) return true;
  return false;
}

bool is_on_host(const Tensor& x) { return x.is_cpu(); }
bool is_host_array(const Tensor& x) { return x.is_cpu() && x.dim(); }
bool is_mask(const Tensor& x) { return x.scalar_type() == kBool || x.scalar_type() == kByte; }

// Refuse the mixtures of devices that CUDA refuses, and wait where it waits.
void apply_cudas_rules(const OperatorHandle& op, ArrayRef<IValue> given) {
  const std::string& name = op.schema().name();
  bool puts = name == "aten::_index_put_impl_", indexes = puts || name == "aten::index";
  for (size_t i = 0; i < given.size(); ++i) {
    if (indexes && i == 1) continue;
    auto* alias = op.schema().arguments()[i].alias_info();
    bool takes_no_scalar = given[i].isList() || (alias && alias->isWrite());
    TORCH_CHECK(!holds(given[i], takes_no_scalar ? is_on_host : is_host_array),
                "Expected all tensors to be on the same device, but ", name,
                " got both cuda and cpu");
  }
  bool waits = op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (name == "aten::repeat_interleave") waits = given[1].isNone();  // no `output_size`
  if (indexes) {
    bool masks = holds(given[1], is_mask), uploads = holds(given[1], is_host_array);
    bool puts_a_number = puts && holds(given[2], is_on_host);
    // A number under one mask becomes `masked_fill_`. Under indices, it is copied over first.
    waits = uploads || masks != puts_a_number;
  }
  if (waits) wait_for_device(name);
}

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  size_t count = op.schema().arguments().size(), first = stack->size() - count;
  apply_cudas_rules(op, ArrayRef<IValue>(*stack).slice(first));
  ++launches;
  HostViews views;
  OptionalDeviceGuard place;
  auto go_to = [&](Device device) {
    if (!place.current_device()) place.reset_device(device);
    TORCH_CHECK(!device.has_index() || device == gpu(),
                "Expected all tensors to be on the same device, but got ", gpu(), " and ", device);
  };
  auto to_host = [&](const IValue& value) -> IValue {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda())
      go_to(value.toTensor().device());
    if (value.isTensor()) return views.host(value.toTensor());
    if (value.isStorage()) return views.host(value.toStorage());
    if (!value.isDevice()) return value;
    go_to(value.toDevice());
    return Device(kCPU);
  };
  auto to_gpu = [&](const IValue& value) -> IValue {
    return value.isTensor() ? views.device(value.toTensor()) : value;
  };
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = map_leaves((*stack)[i], to_host);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  views.write_back();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = map_leaves((*stack)[i], to_gpu);
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  bool crosses = target.is_cuda() != source.is_cuda() && target.numel();
  if (crosses && !non_blocking)
    wait_for_device(target.is_cpu() ? "a blocking copy to the host" : "a blocking upload");
  HostViews views;
  Tensor to = views.host(target), from = views.host(source);
  bool downloads = crosses && target.is_cpu();
  state.transfers += downloads;
  if (!(downloads && non_blocking)) {
    to.copy_(from);
    return target;
  }
  Copy late{view_of(to.storage(), to), to.new_empty(to.sizes()).copy_(from)};
  Tensor junk = to.new_empty({});  // NaN as a float, and -1 as an integer
  std::memset(junk.data_ptr(), to.scalar_type() == kBool ? 1 : 0xff, junk.itemsize());
  to.copy_(junk);
  std::lock_guard lock(queue_lock);
  in_flight.push_back(std::move(late));
  return target;
}

// Streams and events. All streams share one queue, and an event is a place in it.

// CUDA lets the host run only about this many launches ahead.
constexpr int64_t QUEUE_DEPTH = 1024;

struct Mark {
  int64_t copies, launches;
  bool was_asked;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};
thread_local StreamId current_stream[MOST_DEVICES];
std::atomic<StreamId> streams = 0;

struct Guard : impl::DeviceGuardImplInterface {
  static Device resolved(Device device) { return device.has_index() ? device : gpu(); }
  static Stream stream(Device on, StreamId id) { return Stream(Stream::UNSAFE, resolved(on), id); }

  DeviceType type() const override { return kCUDA; }
  // Never none, so that autograd starts a device's thread even while the stand-in is off.
  DeviceIndex deviceCount() const noexcept override { return std::max<int64_t>(state.devices, 1); }
  Device getDevice() const override { return gpu(); }
  Device exchangeDevice(Device next) const override {
    Device previous = gpu();
    setDevice(next);
    return previous;
  }
  void setDevice(Device next) const override {
    TORCH_CHECK(next.index() < deviceCount(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(next);
  }
  void uncheckedSetDevice(Device next) const noexcept override {
    current_index = resolved(next).index();
  }

  Stream getStream(Device on) const noexcept override {
    return stream(on, current_stream[resolved(on).index()]);
  }
  Stream getDefaultStream(Device on) const override { return stream(on, 0); }
  Stream getNewStream(Device on, int) const override { return stream(on, ++streams); }
  Stream getStreamFromGlobalPool(Device on, bool) const override { return stream(on, ++streams); }
  Stream exchangeStream(Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return deliver(), true; }
  void synchronizeStream(const Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }

  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    destroyEvent(std::exchange(*event, new Mark{copies_sent(), launches, false}), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  void block(void*, const Stream&) const override {}
  // A recent one is not done the first time, so that callers take both of their ways.
  bool queryEvent(void* event) const override {
    make_context();  // on the asking thread's device, whichever the event's is
    auto* mark = static_cast<Mark*>(event);
    bool is_recent = mark && mark->copies > arrived && launches - mark->launches < QUEUE_DEPTH;
    if (is_recent && !std::exchange(mark->was_asked, true)) return false;
    if (mark) deliver(mark->copies);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (state.impatient_thread == (uint64_t)pthread_self()) refuse("an event's synchronize");
    if (event) deliver(static_cast<Mark*>(event)->copies);
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    auto between = static_cast<Mark*>(end)->time - static_cast<Mark*>(start)->time;
    return std::chrono::duration<double, std::milli>(between).count();
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return state.devices; }
  bool isAvailable() const override { return state.devices; }
  bool hasCUDA() const override { return state.devices; }
  bool hasPrimaryContext(DeviceIndex) const override { return state.devices; }
  DeviceIndex deviceCount() const override { return state.devices; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(pinned_lock);
    return pinned.count(address);
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// DistributedDataParallel wants one for its statistics.
struct Timer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

struct Silence : WarningHandler {
  void process(const Warning&) override {}
};

}  // namespace

extern "C" void resize(StorageImpl* storage, size_t bytes) {
  DeviceGuard place(storage->device());
  DataPtr memory = allocator.allocate(bytes);
  std::memcpy(memory.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(bytes);
}

extern "C" void install() {
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  SetAllocator(kCUDA, &allocator);
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return std::make_unique<Timer>(); });
  // torch asks its registry for the hooks only once, and has done so: change the object it got.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new ((void*)&at::detail::getCUDAHooks()) Hooks;

  Silence silence;  // about replacing kernels
  WarningUtils::WarningHandlerGuard silenced(&silence);
  for (std::string space : {"aten", "c10d"}) {
    auto* kernels = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, 0);
    if (space == "aten") kernels->impl("copy_", copy);
    for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
      auto op = Dispatcher::singleton().findSchema(name);
      if (!op || name.getNamespace() != space || !op->hasKernelForDispatchKey(DispatchKey::CPU))
        continue;
      // Python has written some of aten's. c10d's own would ask gloo for its CUDA half.
      if (space == "c10d" || !op->hasKernelForDispatchKey(DispatchKey::CUDA))
        kernels->impl(toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}
