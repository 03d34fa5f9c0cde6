// A `cuda:0` in host memory, for a CPU build of torch.
//
// Every operation on the card comes through `on_card`. That applies CUDA's rules, relabels the tensors as the CPU's,
// runs the CPU's kernel, and relabels them back.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <deque>
#include <mutex>
#include <set>

using namespace c10;
using at::Tensor;
using torch::jit::Stack;

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace {

using Names = std::set<std::string>;
const Device CARD(kCUDA, 0), HOST(kCPU);
const Names COPIES{"copy_", "_to_copy", "_foreach_copy_"};
const Names INDEXING{"index", "index_put", "index_put_", "_index_put_impl_"};
// The processor needs the result of these, or at least its size.
const Names READS{"_local_scalar_dense", "nonzero", "bincount", "equal", "masked_select", "_unique2"};
const Names ALLOCATIONS{"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"};
const Names UNDECLARED_VIEWS{"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"};

struct Call {
  OperatorHandle op;
  Stack arguments, results;
};

std::recursive_mutex one_at_a_time;  // The backward pass has a thread of its own.
bool refuses_waits = false, is_logging = false, is_capturing = false;
std::string log_lines;
std::deque<std::vector<Call>> graphs;

struct OneStream : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return CARD; }
  Device getDevice() const override { return CARD; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, CARD); }
  Stream getDefaultStream(Device) const override { return getStream(CARD); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(CARD); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Only a subclass may change a tensor's device.
struct Relabelled : TensorImpl {
  void move(Device device) {
    device_opt_ = device;
    _change_backend_component_keys(device);
  }
};

void relabel(const std::vector<Tensor>& tensors, Device device) {
  for (const Tensor& tensor : tensors) {
    static_cast<Relabelled*>(tensor.unsafeGetTensorImpl())->move(device);
    if (tensor.has_storage())
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}

std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (const Tensor& inner : tensors_in(value.toListRef())) found.push_back(inner);
  }
  return found;
}

void note(const std::string& kind, const std::string& name) {
  TORCH_CHECK(kind != "wait" || !(refuses_waits || is_capturing), "called a synchronizing CUDA operation (", name, ")");
  if (is_logging) log_lines += kind + " " + name + "\n";
}

struct Verdict {
  bool waits = false, results_on_host = false;
};

// Refuses what CUDA refuses, and says whether the processor would have to wait for the card.
Verdict judge(const std::string& name, const FunctionSchema& schema, ArrayRef<IValue> values) {
  Verdict verdict{READS.count(name) > 0};
  bool crosses = false, non_blocking = false, is_copy = COPIES.count(name);
  bool takes_no_host_numbers = name.starts_with("_fused_") || name.starts_with("_amp_") || name == "cat" || name == "stack";
  for (size_t index = 0; index < values.size(); index++) {
    const Argument& argument = schema.arguments()[index];
    const IValue& value = values[index];
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = INDEXING.count(name) && argument.name() == "indices";
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu' (", name, ")");
    if (value.isDevice()) verdict.results_on_host = value.toDevice().is_cpu();
    if (argument.name() == "non_blocking") non_blocking = value.toBool();
    for (const Tensor& tensor : tensors_in(value)) {
      bool is_number = tensor.dim() == 0 && !is_written;  // It travels among the kernel's arguments.
      if (is_index) {
        verdict.waits |= !tensor.is_cuda() || tensor.scalar_type() == kBool;
      } else if (!tensor.is_cuda() && is_copy) {
        crosses |= !(is_number && name == "copy_");
        verdict.results_on_host |= is_written;
      } else {
        TORCH_CHECK(tensor.is_cuda() || (is_number && !takes_no_host_numbers),
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu (", name, ", argument ",
                    argument.name(), ")");
      }
    }
  }
  verdict.waits |= is_copy && (crosses || verdict.results_on_host) && !non_blocking;
  return verdict;
}

// The CPU's fused optimizers lack this rule.
void check_layouts(const std::vector<Tensor>& weights, const std::vector<Tensor>& gradients) {
  for (size_t index = 0; index < weights.size(); index++) {
    const Tensor &weight = weights[index], &gradient = gradients[index];
    bool alike = weight.dtype() == gradient.dtype();
    for (int dim = 0; dim < weight.dim(); dim++)
      alike &= weight.size(dim) == 1 || weight.stride(dim) == gradient.stride(dim);
    TORCH_CHECK(alike, "params and grads must have same dtype, device, and layout");
  }
}

Stack run_on_host(const OperatorHandle& op, Stack values, bool results_on_host) {
  struct Borrowed {
    std::vector<Tensor> tensors;
    ~Borrowed() { relabel(tensors, CARD); }
  } borrowed;
  for (const Tensor& tensor : tensors_in(values))
    if (tensor.is_cuda()) borrowed.tensors.push_back(tensor);
  for (IValue& value : values)
    if (value.isDevice() && value.toDevice().is_cuda()) value = HOST;
  relabel(borrowed.tensors, HOST);
  impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &values);
  if (!results_on_host)
    for (const Tensor& result : tensors_in(values)) borrowed.tensors.push_back(result);
  return values;
}

// A graph keeps the card's addresses, whatever becomes of the tensors, and the numbers that the host had at the time.
IValue captured(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    Tensor data = value.toTensor().variable_data();
    if (data.is_cuda()) return data;
    data = data.clone();
    if (value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) data.unsafeGetTensorImpl()->set_wrapped_number(true);
    return data;
  }
  if (!value.isList()) return value;
  impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) items.push_back(captured(item));
  return items;
}

void on_card(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  std::lock_guard lock(one_at_a_time);
  const FunctionSchema& schema = op.schema();
  for (const Tensor& tensor : tensors_in(torch::jit::last(*stack, schema.arguments().size())))
    if (tensor.has_storage() && tensor.storage().device().is_meta())  // The compiler's tensors have no data.
      return op.redispatchBoxed(DispatchKeySet(DispatchKey::Meta), stack);

  std::string name = schema.name().substr(std::string("aten::").size());
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  Verdict verdict = judge(name, schema, arguments);
  if (name == "_fused_sgd_" || name == "_fused_adamw_")
    check_layouts(arguments[0].toTensorVector(), arguments[1].toTensorVector());
  const AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  bool launches = !(alias && !alias->isWrite()) && !ALLOCATIONS.count(name) && !UNDECLARED_VIEWS.count(name);
  if (verdict.waits || launches) note(verdict.waits ? "wait" : "launch", name);

  Stack results = run_on_host(op, arguments, verdict.results_on_host);
  if (is_capturing && launches) graphs.back().push_back({op, fmap(arguments, captured), fmap(results, captured)});
  stack->insert(stack->end(), results.begin(), results.end());
}

bool has_own_kernel(const OperatorHandle& op) {
  // The others are made of operations that have, and so reach the card by themselves.
  return !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
         (op.hasKernelForDispatchKey(DispatchKey::CPU) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional));
}

}  // namespace

extern "C" {

void install() {
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new OneStream);
  SetAllocator(kCUDA, GetCPUAllocator(), 0);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    bool takes_storage = name.name == "aten::set_" && name.overload_name.starts_with("source_Storage");
    if (op && name.name.starts_with("aten::") && has_own_kernel(*op) && !takes_storage)
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&on_card>());
  }
}

void refuse_waits(bool refuse) { refuses_waits = refuse; }

void start_log() {
  log_lines.clear();
  is_logging = true;
}

const char* end_log() {
  is_logging = false;
  return log_lines.c_str();
}

void add_to_log(const char* line) {
  if (is_logging) log_lines += std::string(line) + "\n";
}

int begin_capture() {
  is_capturing = true;
  graphs.emplace_back();
  return graphs.size() - 1;
}

void end_capture() { is_capturing = false; }

void replay(int graph) {
  std::lock_guard lock(one_at_a_time);
  note("launch", "graph");
  static auto copy = Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  for (const Call& call : graphs[graph]) {
    auto now = tensors_in(run_on_host(call.op, call.arguments, false)), then = tensors_in(call.results);
    for (size_t index = 0; index < then.size(); index++)
      if (!then[index].is_same(now[index]) && then[index].const_data_ptr() != now[index].const_data_ptr())
        run_on_host(copy, {then[index], now[index], false}, false);
  }
}
}
