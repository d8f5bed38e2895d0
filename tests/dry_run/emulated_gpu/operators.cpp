// Values for PyTorch's operators. Each CUDA kernel of aten is wrapped in the dispatcher, which lies below autograd,
// custom operators and compiled graphs.
//
// The real kernel runs first, muted, so that its checks, its choices and its outputs' strides are those of a GPU. Then
// the CPU's kernel runs on the values of the same tensors. Where references.py defines one, that runs in its place.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include "engine/emulator.h"

using namespace emulator;
using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

namespace {

Stream current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

// A host tensor over the same values. It counts as an access to all bytes from its first element to its last.
Tensor on_host(const Tensor& tensor, Use use, const std::string& name) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    at::TensorOptions options(tensor.dtype());
    if (!tensor.numel()) return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), options);
    size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    access({tensor.const_data_ptr(), size}, use, current_stream(), name);
    return at::from_blob(values_at(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
}

IValue on_host(const IValue& argument, Use use, const std::string& name) {
    if (argument.isTensor()) return on_host(argument.toTensor(), use, name);
    if (argument.isDevice()) return c10::Device(c10::kCPU);
    if (argument.isGenerator()) return {};
    if (!argument.isList()) return argument;
    c10::impl::GenericList items(argument.toList().elementType());
    for (const IValue& item : argument.toListRef()) items.push_back(on_host(item, use, name));
    return items;
}

// Puts what the host has computed into the real kernel's result. For None, the result stays as it is.
void deliver(const IValue& computed, IValue& result, const c10::OperatorHandle& op) {
    if (computed.isNone() || (computed.isTensor() && !computed.toTensor().defined())) return;
    if (result.isTensorList()) {
        for (size_t index = 0; index < result.toListRef().size(); index++) {
            IValue item = result.toListRef()[index];
            deliver(computed.toListRef().at(index), item, op);
        }
    } else if (!result.isTensor()) {
        result = computed;
    } else if (result.toTensor().defined()) {
        const Tensor &from = computed.toTensor(), &to = result.toTensor();
        const std::string& name = op.schema().name();
        // The real kernel has sized its result by zeros.
        if (op.hasTag(at::Tag::dynamic_output_shape)) to.resize_(from.sizes());
        if (to.sizes() != from.sizes()) fail(c10::str(name, " gives ", to.sizes(), ", and its values ", from.sizes()));
        on_host(to, Use::WRITES, name).copy_(from);
    }
}

bool is_on_host(const IValue& argument) {
    if (argument.isTensorList()) return std::ranges::any_of(argument.toListRef(), is_on_host);
    return argument.isTensor() && argument.toTensor().is_cpu();
}

// Random numbers follow from the CUDA generator's state, so that saving and restoring that works as on a GPU.
uint64_t seed_of(const Stack& arguments) {
    auto given = std::ranges::find_if(arguments, &IValue::isGenerator);
    at::Generator cuda = given == arguments.end() ? at::cuda::detail::getDefaultCUDAGenerator() : given->toGenerator();
    // The host's generator keeps 32 bits of a seed.
    return c10::twang_mix64(c10::twang_mix64(cuda.current_seed()) + cuda.get_offset());
}

class WithValues : public c10::OperatorKernel {
   public:
    explicit WithValues(const c10::OperatorHandle& op)
        : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
          reference_(c10::Dispatcher::singleton().findSchema(
              {"emulated" + op.schema().name().substr(strlen("aten")), op.schema().overload_name()})) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        if (muted().depth) return real_.callBoxed(op, keys, stack);
        Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
        // A copy to or from the host ends in cudaMemcpyAsync, which has values.
        if (op.schema().name().ends_with("copy_") && std::ranges::any_of(arguments, is_on_host)) {
            return real_.callBoxed(op, keys, stack);
        }
        std::optional<uint64_t> seed;
        if (op.hasTag(at::Tag::nondeterministic_seeded)) seed = seed_of(arguments);

        const Muted before = muted();
        muted().depth++;
        auto unmute = c10::make_scope_exit([] { muted().depth--; });
        real_.callBoxed(op, keys, stack);
        if (muted().launches == before.launches) return;  // it was a view, or its tensors were empty

        compute(op, arguments, seed);
        const auto& returns = op.schema().returns();
        for (size_t index = 0; index < returns.size(); index++) {
            if (!returns[index].alias_info()) deliver(arguments[index], stack->end()[index - returns.size()], op);
        }
        // As `item` does. Its wait must come after the accesses that were just noted.
        if (muted().host_waits > before.host_waits) engine::host_waits_for_stream(current_stream());
    }

   private:
    // Replaces the arguments with the results.
    void compute(const c10::OperatorHandle& op, Stack& arguments, std::optional<uint64_t> seed) {
        const std::string& name = op.schema().name();
        if (!reference_ && !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
            fail("the operator " + name + " has no values in references.py");
        }
        for (size_t index = 0; index < arguments.size(); index++) {
            const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
            arguments[index] = on_host(arguments[index], alias && alias->isWrite() ? Use::WRITES : Use::READS, name);
        }
        at::Generator host = at::detail::getDefaultCPUGenerator();
        Tensor state = seed ? host.get_state() : Tensor();
        if (seed) host.set_current_seed(*seed);
        c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
        reference_.value_or(op).redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
        if (seed) host.set_state(state);
    }

    c10::SafeKernelFunction real_;
    std::optional<c10::OperatorHandle> reference_;
};

bool needs_values(const c10::OperatorHandle& op) {
    const std::string& name = op.schema().name();
    // These only allocate. PyTorch calls some of them with arguments that cannot be boxed.
    if (!name.starts_with("aten::") || name.starts_with("aten::empty") || name == "aten::resize_") return false;
    // `copy_` has one kernel for all devices.
    return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_";
}

}  // namespace

extern "C" {

void emulator_wrap_operators() {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
        if (auto op = dispatcher.findSchema(name); op && needs_values(*op)) {
            auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<WithValues>(*op));
            library.impl(c10::toString(name).c_str(), std::move(kernel));
        }
    }
}

// Each block that PyTorch's allocator hands out holds NaN, whatever it held before. CUDA must have started.
void emulator_poison_new_tensors() {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([]<typename Entry>(const Entry& entry) {
        if (entry.action_ == Entry::ALLOC) poison({reinterpret_cast<const void*>(entry.addr_), entry.size_});
    });
}
}
