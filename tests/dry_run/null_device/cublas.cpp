// cuBLAS and cuBLASLt: each matmul is a line of the trace. Their own checks of shapes and alignment are not made.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <string>

#include "device.h"

struct cublasContext {
    cudaStream_t stream = nullptr;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

cublasStatus_t matmul(cudaStream_t stream, int batch, const char* kind, const void* a, const void* b) {
    if (!is_device_memory(a) || !is_device_memory(b)) return CUBLAS_STATUS_INVALID_VALUE;
    launch_kernel(stream, (std::string(batch > 1 ? "batched-matmul" : "matmul") + kind).c_str());
    return CUBLAS_STATUS_SUCCESS;
}

const char* fp32_kind(cublasHandle_t handle) { return handle->math == CUBLAS_TF32_TENSOR_OP_MATH ? "-tf32" : ""; }

const char* kind_of(uint64_t input, uint64_t output) {
    if (input == CUDA_R_8F_E4M3 || input == CUDA_R_8F_E5M2) return "-fp8";
    return input != CUDA_R_32F && output == CUDA_R_32F ? "-into-fp32" : "";
}

// cuBLASLt's descriptors are opaque structures of fixed size. Ours keep a number or two, in their first words.
template <typename Descriptor>
cublasStatus_t describe(Descriptor** descriptor, uint64_t first, uint64_t second = 0) {
    *descriptor = new Descriptor{{first, second}};
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
    handle->math = math;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int, int, const float*,
                           const float* a, int, const float* b, int, const float*, float*, int) {
    return matmul(handle->stream, 1, fp32_kind(handle), a, b);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int, int,
                                         const float*, const float* a, int, long long, const float* b, int, long long,
                                         const float*, float*, int, long long, int batch) {
    return matmul(handle->stream, batch, fp32_kind(handle), a, b);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                            const void* a, cudaDataType input, int, const void* b, cudaDataType, int, const void*,
                            void*, cudaDataType output, int, cublasComputeType_t, cublasGemmAlgo_t) {
    return matmul(handle->stream, 1, kind_of(input, output), a, b);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int, int,
                                          const void*, const void* a, cudaDataType, int, long long, const void* b,
                                          cudaDataType, int, long long, const void*, void*, cudaDataType, int,
                                          long long, int batch, cublasComputeType_t, cublasGemmAlgo_t) {
    return matmul(handle->stream, batch, "", a, b);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    *handle = new_handle<cublasLtHandle_t>();
    return CUBLAS_STATUS_SUCCESS;
}

// An operation keeps its type of arithmetic.
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t type, cudaDataType_t) {
    return describe(operation, type);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    delete operation;
    return CUBLAS_STATUS_SUCCESS;
}

// A layout keeps the number of its matrices, and their type.
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t, uint64_t,
                                          int64_t) {
    return describe(layout, 1, type);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t) {
    if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) layout->data[0] = *static_cast<const int32_t*>(value);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    delete layout;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* algorithms, int* found) {
    algorithms[0] = {};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void*, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t, const void*,
                              const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t result,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
    bool in_tf32 = operation->data[0] == CUBLAS_COMPUTE_32F_FAST_TF32;
    return matmul(stream, a_layout->data[0], in_tf32 ? "-tf32" : kind_of(a_layout->data[1], result->data[1]), a, b);
}
