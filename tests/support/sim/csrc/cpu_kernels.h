// Runs any op on the device through its CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "bad_data.h"
#include "runtime.h"

namespace sim {

using torch::jit::Stack;

// Their result, or its size, has to reach the host.
const std::set<std::string> kSyncingOps{
    "_local_scalar_dense", "_unique", "_unique2", "bincount", "equal", "masked_select", "nonzero",
    "unique_consecutive", "unique_dim"};

// cuBLAS runs these, and it has an error of its own for a lost device.
const std::set<std::string> kMatrixOps{"addmm", "baddbmm", "bmm", "mm"};

void launch_op(const std::string& op) {
  try {
    launch();
  } catch (const c10::AcceleratorError&) {
    TORCH_CHECK(!kMatrixOps.contains(op), "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`");
    throw;
  }
}

std::string op_name(const c10::OperatorName& name) { return name.name.substr(name.name.find("::") + 2); }

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

at::Generator cpu_generator(const c10::IValue& given) {
  auto generator = given.isGenerator() ? given.toGenerator() : default_generator;
  TORCH_CHECK(
      generator.device() == kDevice,
      "Expected a 'sim' device type for generator but found '", generator.device().type(), "'");
  return generator.get<Generator>()->cpu;
}

// Pops the op's arguments into `call`, as its CPU kernel takes them. Returns whether CUDA would sync for this call.
bool pop_arguments(Stack* stack, Call& call, HostAliases& aliases) {
  const auto& parameters = call.schema.arguments();
  const size_t first = stack->size() - parameters.size();
  bool syncs = kSyncingOps.contains(call.op);
  for (size_t i = 0; i < parameters.size(); i++) {
    c10::IValue value = (*stack)[first + i];
    if (value.isDevice()) value = c10::Device(at::kCPU);
    if (parameters[i].name() == "generator") value = cpu_generator(value);
    const bool is_index_list = parameters[i].name() == "indices" && value.isList();
    call.arguments.push_back(map_tensors(value, [&](const Tensor& tensor) {
      TORCH_CHECK(
          on_device(tensor) || tensor.dim() == 0 || is_index_list,
          "Expected all tensors to be on the same device, but found at least two devices, sim:0 and cpu! (",
          call.op, ")");
      // A mask goes through nonzero, and a CPU index through a blocking copy.
      syncs |= is_index_list && (tensor.scalar_type() == at::kBool || !on_device(tensor));
      return aliases.to_host(tensor);
    }));
  }
  stack->resize(first);
  return syncs || (call.op == "repeat_interleave" && call["output_size"].isNone());
}

// Runs the kernel, again with harmless values after each listed error. Bad data sets `fault` instead of raising.
Stack compute(const c10::OperatorHandle& op, Call& call, int& fault) {
  std::set<const CpuError*> repaired;
  while (true) {
    try {
      Stack results = call.arguments;
      call_cpu_kernel(op, &results);
      return results;
    } catch (const std::exception& exception) {
      const CpuError* error = find_cpu_error(call, exception.what());
      if (!error || !repaired.insert(error).second) {
        if (poisoned()) catch_up();  // the kernel was fed garbage by an earlier fault: report that one
        throw;                       // a shape or dtype error, which the host raises on CUDA too
      }
      make_harmless(call, *error);
      if (fault == kNoFault) fault = kDeviceAssert;
    }
  }
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  HostAliases aliases;
  Call call{op.schema(), op_name(op.operator_name()), {}};
  const bool syncs = pop_arguments(stack, call, aliases);
  syncs ? host_sync() : launch_op(call.op);

  int fault = run_prechecks(call);
  const Stack results = compute(op, call, fault);
  if (fault != kNoFault) fail_kernel(fault);

  aliases.apply_resizes();
  for (const auto& result : results) {
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) { return aliases.to_device(tensor); }));
  }
}

}  // namespace sim
