// cuDNN's graph API, which PyTorch and Transformer Engine use for attention. Every graph gets one engine, which needs
// no workspace. Whether the real library would find one is not known here.
#include <cudnn.h>

#include "device.h"

struct cudnnContext {
    cudaStream_t stream = nullptr;
};

namespace {

// For some graphs, such as Blackwell's with heads of 256 channels, the caller asks for an engine by its number.
constexpr int64_t NUMBERED_ENGINES = 64;

// The attributes that are lists, which an engine with no options and no quirks leaves empty.
bool is_empty_list(cudnnBackendAttributeName_t name) {
    return name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE ||
           name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
    *descriptor = new_handle<cudnnBackendDescriptor_t>();
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
    if (count) *count = !is_empty_list(name) && (room == 1 || name == CUDNN_ATTR_ENGINEHEUR_RESULTS);
    if (values && room > 0) {
        bool counts_engines = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
        if (type == CUDNN_TYPE_INT64) *static_cast<int64_t*>(values) = counts_engines ? NUMBERED_ENGINES : 0;
        if (type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
    launch_kernel(handle->stream, "cudnn");
    return CUDNN_STATUS_SUCCESS;
}
