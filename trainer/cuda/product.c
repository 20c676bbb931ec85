/* cuBLASLt is column-major, where a row-major matrix reads as its transpose. So it is asked for
 * out^T = b^T a^T: its A is our b, and its B is our a. */
#include "trainer/cuda/product.h"

#include <cublasLt.h>
#include <stdlib.h>

/* What NVIDIA recommends from Hopper on. */
enum { WORKSPACE_BYTES = 32 << 20 };

struct products {
    cublasLtHandle_t handle;
    void *workspace;
};

struct call {
    cublasStatus_t status; /* the first failure */
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, out;
    cublasLtMatmulPreference_t preference;
};

struct products *products_create(struct gpu *gpu)
{
    struct products *products = xcalloc(1, sizeof *products);
    cublasStatus_t status = cublasLtCreate(&products->handle);
    if (status != CUBLAS_STATUS_SUCCESS)
        gpu_fail(gpu, "cannot start cuBLASLt: %s", cublasLtGetStatusString(status));
    gpu_ok(gpu, cudaMalloc(&products->workspace, WORKSPACE_BYTES), "starting cuBLASLt");
    return products;
}

void products_destroy(struct gpu *gpu)
{
    if (!gpu->products)
        return;
    gpu_release(&gpu->device, gpu->products->workspace);
    if (gpu->products->handle)
        cublasLtDestroy(gpu->products->handle);
    free(gpu->products);
}

#define TRY(call, step)                                                                            \
    ((call)->status = (call)->status == CUBLAS_STATUS_SUCCESS ? (step) : (call)->status)

static void describe(struct call *call, cublasLtMatmulDescAttributes_t name, const void *value,
                     size_t bytes)
{
    TRY(call, cublasLtMatmulDescSetAttribute(call->operation, name, value, bytes));
}

static void describe_number(struct call *call, cublasLtMatmulDescAttributes_t name, int32_t value)
{
    describe(call, name, &value, sizeof value);
}

static void describe_pointer(struct call *call, cublasLtMatmulDescAttributes_t name,
                             const void *pointer)
{
    if (pointer)
        describe(call, name, &pointer, sizeof pointer);
}

static void describe_operation(struct call *call, const struct product *product)
{
    TRY(call, cublasLtMatmulDescCreate(&call->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    describe_number(call, CUBLASLT_MATMUL_DESC_TRANSA,
                    product->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    describe_number(call, CUBLASLT_MATMUL_DESC_TRANSB,
                    product->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    describe_pointer(call, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product->b.scale);
    describe_pointer(call, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product->a.scale);
    describe_pointer(call, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product->bias);
    if (product->bias)
        describe_number(call, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (product->fast_sums)
        describe(call, CUBLASLT_MATMUL_DESC_FAST_ACCUM, &(int8_t){1}, sizeof(int8_t));
}

static void describe_layout(struct call *call, cublasLtMatrixLayout_t *layout, struct operand of)
{
    TRY(call, cublasLtMatrixLayoutCreate(layout, of.type, of.matrix.columns, of.matrix.rows,
                                         of.matrix.stride));
}

static void prefer(struct call *call, cublasLtMatmulPreferenceAttributes_t name, uint32_t value)
{
    TRY(call, cublasLtMatmulPreferenceSetAttribute(call->preference, name, &value, sizeof value));
}

/* In bytes, up to 256. cuBLASLt looks at the stride itself. */
static uint32_t alignment_of(struct operand operand)
{
    uintptr_t address = (uintptr_t)operand.matrix.data | 256;
    return (uint32_t)(address & -address);
}

static void describe_preference(struct call *call, const struct product *product)
{
    TRY(call, cublasLtMatmulPreferenceCreate(&call->preference));
    TRY(call, cublasLtMatmulPreferenceSetAttribute(call->preference,
                                                   CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                   &(uint64_t){WORKSPACE_BYTES}, sizeof(uint64_t)));
    prefer(call, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product->b));
    prefer(call, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product->a));
    prefer(call, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product->out));
    prefer(call, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product->out));
    /* A long sum may be split, but its pieces must not be added up in bf16. */
    if (product->out.type == CUDA_R_16BF && !product->a.scale)
        prefer(call, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
               CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

/* cuBLASLt remembers its own choices, so asking each time costs microseconds. */
static void multiply(struct gpu *gpu, struct call *call, const struct product *product)
{
    const struct products *products = gpu->products;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    TRY(call,
        cublasLtMatmulAlgoGetHeuristic(products->handle, call->operation, call->b, call->a,
                                       call->out, call->out, call->preference, 1, &best, &found));
    TRY(call, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
    const float one = 1, kept = product->adds;
    void *out = product->out.matrix.data;
    TRY(call,
        cublasLtMatmul(products->handle, call->operation, &one, product->b.matrix.data, call->b,
                       product->a.matrix.data, call->a, &kept, out, call->out, out, call->out,
                       &best.algo, products->workspace, WORKSPACE_BYTES, gpu->stream));
}

static void forget(const struct call *call)
{
    const cublasLtMatrixLayout_t layouts[] = {call->a, call->b, call->out};
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i])
            cublasLtMatrixLayoutDestroy(layouts[i]);
    if (call->preference)
        cublasLtMatmulPreferenceDestroy(call->preference);
    if (call->operation)
        cublasLtMatmulDescDestroy(call->operation);
}

void product_run(struct gpu *gpu, struct product product)
{
    struct matrix a = product.a.matrix;
    if (gpu->failed || a.rows == 0)
        return;
    struct call call = {.status = CUBLAS_STATUS_SUCCESS};
    describe_operation(&call, &product);
    describe_layout(&call, &call.a, product.a);
    describe_layout(&call, &call.b, product.b);
    describe_layout(&call, &call.out, product.out);
    describe_preference(&call, &product);
    multiply(gpu, &call, &product);
    forget(&call);
    if (call.status != CUBLAS_STATUS_SUCCESS)
        gpu_fail(gpu, "cuBLASLt: %s, in a product of [%d, %d]%s and [%d, %d]%s%s",
                 cublasLtGetStatusString(call.status), a.rows, a.columns,
                 product.a.transposed ? "^T" : "", product.b.matrix.rows, product.b.matrix.columns,
                 product.b.transposed ? "^T" : "", product.a.scale ? " in FP8" : "");
}
