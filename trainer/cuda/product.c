/* cuBLASLt is column-major, where a row-major matrix reads as its transpose. So it is asked for
 * out^T = b^T a^T: its A is our b, and its B is our a.
 *
 * It only estimates which of its algorithms is fastest, so its best few are timed on each kind of
 * large product. They add in different orders. That is left out in f32, whose runs repeat to the
 * bit. */
#include "trainer/cuda/product.h"

#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>

#include "trainer/cuda/contest.h"

/* What NVIDIA recommends from Hopper on. */
enum { WORKSPACE_BYTES = 32 << 20 };
enum { ADA_CAPABILITY = 89, LEAST_ADA_FP8_VERSION = 120103 };
/* Products are of one kind if they have the same number of rows, to this multiple. */
enum { KIND_ROWS = 256, MAX_KINDS = 1024 };

/* All ints, so that two can be compared with memcmp. */
struct traits {
    int rows, biased, adds;
    struct operand_traits {
        int columns, stride, type, transposed, alignment;
    } a, b, out;
};

struct kind {
    struct traits traits;
    cublasLtMatmulHeuristicResult_t algorithms[CONTEST_MAX_ENTRANTS];
    struct contest contest;
};

struct products {
    cublasLtHandle_t handle;
    void *workspace;
    bool timed, reported;
    struct kind *kinds[MAX_KINDS];
    int kind_count;
};

struct call {
    cublasStatus_t status; /* the first failure */
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, out;
    cublasLtMatmulPreference_t preference;
};

static void read_setting(struct gpu *gpu, struct products *products)
{
    const char *setting = getenv("DDLORA_PRODUCTS");
    bool given = setting && *setting, untimed = given && strcmp(setting, "untimed") == 0;
    products->timed = !untimed && gpu->device.type != ELEMENT_F32;
    products->reported = given && strcmp(setting, "report") == 0;
    if (given && !untimed && !products->reported)
        gpu_fail(gpu, "DDLORA_PRODUCTS is '%s', and the choices are 'untimed' and 'report'",
                 setting);
}

static void check_version(struct gpu *gpu)
{
    size_t version = cublasLtGetVersion();
    if (gpu->fp8 && gpu->capability == ADA_CAPABILITY && version < LEAST_ADA_FP8_VERSION)
        gpu_fail(gpu,
                 "the cuBLASLt that was found is %zu.%zu.%zu, and --dtype fp8 on %s needs 12.1.3 "
                 "or later",
                 version / 10000, version / 100 % 100, version % 100, gpu->device.name);
}

struct products *products_create(struct gpu *gpu)
{
    struct products *products = xcalloc(1, sizeof *products);
    read_setting(gpu, products);
    check_version(gpu);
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
    for (int i = 0; i < gpu->products->kind_count; i++) {
        contest_free(&gpu->products->kinds[i]->contest);
        free(gpu->products->kinds[i]);
    }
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

/* Returns how many it found, the likeliest first. cuBLASLt remembers its answers, so asking each
 * time costs microseconds. */
static int find_algorithms(const struct gpu *gpu, struct call *call, int wanted,
                           cublasLtMatmulHeuristicResult_t *algorithms)
{
    int found = 0;
    TRY(call, cublasLtMatmulAlgoGetHeuristic(gpu->products->handle, call->operation, call->b,
                                             call->a, call->out, call->out, call->preference,
                                             wanted, algorithms, &found));
    TRY(call, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
    return call->status == CUBLAS_STATUS_SUCCESS ? found : 0;
}

static cublasStatus_t multiply_by(const struct gpu *gpu, const struct call *call,
                                  const struct product *product, const cublasLtMatmulAlgo_t *way)
{
    const float one = 1, kept = product->adds;
    void *out = product->out.matrix.data;
    return cublasLtMatmul(gpu->products->handle, call->operation, &one, product->b.matrix.data,
                          call->b, product->a.matrix.data, call->a, &kept, out, call->out, out,
                          call->out, way, gpu->products->workspace, WORKSPACE_BYTES, gpu->stream);
}

static void multiply_untimed(const struct gpu *gpu, struct call *call,
                             const struct product *product)
{
    cublasLtMatmulHeuristicResult_t likeliest;
    find_algorithms(gpu, call, 1, &likeliest);
    TRY(call, multiply_by(gpu, call, product, &likeliest.algo));
}

static struct operand_traits traits_of(struct operand of)
{
    return (struct operand_traits){of.matrix.columns, of.matrix.stride, of.type, of.transposed,
                                   (int)alignment_of(of)};
}

/* Returns NULL for a product that is not timed. */
static struct kind *kind_of(const struct gpu *gpu, struct call *call, const struct product *product)
{
    struct products *products = gpu->products;
    int rows = product->a.matrix.rows;
    if (!products->timed || rows < KIND_ROWS || call->status != CUBLAS_STATUS_SUCCESS)
        return NULL;
    struct traits traits = {
        round_up(rows, KIND_ROWS), product->bias != NULL, product->adds,
        traits_of(product->a),     traits_of(product->b), traits_of(product->out)};
    for (int i = 0; i < products->kind_count; i++)
        if (memcmp(&products->kinds[i]->traits, &traits, sizeof traits) == 0)
            return products->kinds[i];
    if (products->kind_count == MAX_KINDS)
        return NULL;
    struct kind *kind = products->kinds[products->kind_count++] = xcalloc(1, sizeof *kind);
    kind->traits = traits;
    kind->contest.entrants = find_algorithms(gpu, call, CONTEST_MAX_ENTRANTS, kind->algorithms);
    return kind->contest.entrants ? kind : NULL;
}

struct words {
    char text[256];
};

static struct words operand_words(struct operand of)
{
    const char *type = of.type == CUDA_R_32F       ? "f32"
                       : of.type == CUDA_R_16BF    ? "bf16"
                       : of.type == CUDA_R_8F_E4M3 ? "e4m3"
                                                   : "e5m2";
    struct words words;
    snprintf(words.text, sizeof words.text, "%s[%d,%d]%s", type, of.matrix.rows, of.matrix.columns,
             of.transposed ? "^T" : "");
    return words;
}

static struct words product_words(const struct product *product)
{
    struct words words;
    snprintf(words.text, sizeof words.text, "%.40s %s %.40s %.40s%s",
             operand_words(product->out).text, product->adds ? "+=" : "=",
             operand_words(product->a).text, operand_words(product->b).text,
             product->bias ? " + bias" : "");
    return words;
}

static void report(const struct contest *contest, const struct product *product)
{
    struct matrix a = product->a.matrix;
    double best = contest->seconds[contest->winner] * a.rows, first = contest->seconds[0] * a.rows;
    double operations = 2.0 * a.rows * a.columns * product->out.matrix.columns;
    fprintf(stderr, "%s: %.0f us, %.0f TFLOP/s by algorithm %d of %d; %.0f us by the first\n",
            product_words(product).text, 1e6 * best, 1e-12 * operations / best, contest->winner + 1,
            contest->entrants, 1e6 * first);
}

/* An algorithm was found for one number of rows, and may refuse another. */
static bool try_algorithm(const struct gpu *gpu, const struct call *call,
                          const struct product *product, const cublasLtMatmulAlgo_t *way)
{
    cublasLtMatmulHeuristicResult_t needs;
    return cublasLtMatmulAlgoCheck(gpu->products->handle, call->operation, call->b, call->a,
                                   call->out, call->out, way, &needs) == CUBLAS_STATUS_SUCCESS &&
           needs.workspaceSize <= WORKSPACE_BYTES &&
           multiply_by(gpu, call, product, way) == CUBLAS_STATUS_SUCCESS;
}

static void multiply(struct gpu *gpu, struct call *call, const struct product *product)
{
    struct kind *kind = kind_of(gpu, call, product);
    if (!kind) {
        multiply_untimed(gpu, call, product);
        return;
    }
    bool was_decided = kind->contest.decided;
    int entrant = contest_begin(gpu, &kind->contest, product->a.matrix.rows);
    if (!try_algorithm(gpu, call, product, &kind->algorithms[entrant].algo))
        multiply_untimed(gpu, call, product);
    contest_end(gpu, &kind->contest);
    if (gpu->products->reported && kind->contest.decided && !was_decided)
        report(&kind->contest, product);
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
    if (gpu->failed || product.a.matrix.rows == 0)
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
        gpu_fail(gpu, "cuBLASLt: %s, in %s (strides %d, %d and %d; aligned to %u, %u and %u bytes)",
                 cublasLtGetStatusString(call.status), product_words(&product).text,
                 product.out.matrix.stride, product.a.matrix.stride, product.b.matrix.stride,
                 alignment_of(product.out), alignment_of(product.a), alignment_of(product.b));
}
