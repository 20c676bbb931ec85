#include "trainer/cpu/matmul.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "trainer/cpu/pack.h"

/* Row counts vary without end, so each thread keeps the most recently used shapes only. */
enum { CACHE_SETS = 64, CACHE_WAYS = 8 };
/* Adapters are narrow. */
enum { MAX_NARROW = 128 };

struct shape {
    struct layout {
        int type, rows, columns, row_step, column_step;
    } operands[3];
    int mode, threads;
};

enum { ARGUMENT_COUNT = 4, SCRATCH_ARGUMENT = 3 };

struct kernel {
    struct shape shape;
    dnnl_primitive_t primitive; /* NULL in an empty entry */
    dnnl_exec_arg_t arguments[ARGUMENT_COUNT];
    size_t scratch_bytes;
    uint64_t last_use;
};

struct worker {
    dnnl_stream_t stream;
    void *scratch;
    size_t scratch_bytes;
    uint64_t uses;
    struct kernel cache[CACHE_SETS][CACHE_WAYS];
};

struct matmuls {
    dnnl_engine_t engine;
    _Atomic dnnl_status_t failure;
    int threads;
    struct worker *workers;
};

static bool has_instructions(unsigned wanted)
{
    return (dnnl_get_effective_cpu_isa() & wanted) == wanted;
}

/* oneDNN 3 made memory descriptors opaque, and dropped operation descriptors. */
#if DNNL_VERSION_MAJOR >= 3
static dnnl_status_t describe_matmul(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                                     dnnl_memory_desc_t layouts[3], dnnl_primitive_attr_t attr)
{
    dnnl_status_t status = dnnl_matmul_primitive_desc_create(out, engine, layouts[0], layouts[1],
                                                             NULL, layouts[2], attr);
    for (int i = 0; i < 3; i++)
        dnnl_memory_desc_destroy(layouts[i]);
    return status;
}
#define describe_strided dnnl_memory_desc_create_with_strides
#define describe_tagged dnnl_memory_desc_create_with_tag
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1, 0, dnnl_data_type_undef)
#else
/* On large weights, version 2's first choice loses up to a third for some row counts, and compiles
 * code for each. Its "gemm" is steady. With AMX the first choice is much the faster, but for a
 * single row, where it still copies all the weights. */
static bool prefers_gemm(const dnnl_memory_desc_t layouts[3])
{
    bool is_large = layouts[1].dims[0] > MAX_NARROW && layouts[1].dims[1] > MAX_NARROW;
    bool is_packed = layouts[1].format_desc.blocking.inner_nblks > 0;
    return !is_packed &&
           (layouts[0].dims[0] == 1 || (is_large && matmul_bf16_support() != BF16_AMX));
}

static bool is_gemm(const_dnnl_primitive_desc_t description)
{
    const char *name = "";
    dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, &name);
    return strstr(name, "gemm:") == name;
}

static dnnl_status_t describe_matmul(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                                     dnnl_memory_desc_t layouts[3], dnnl_primitive_attr_t attr)
{
    dnnl_matmul_desc_t operation;
    dnnl_primitive_desc_iterator_t choices = NULL;
    dnnl_status_t status =
        dnnl_matmul_desc_init(&operation, &layouts[0], &layouts[1], NULL, &layouts[2]);
    if (!status && prefers_gemm(layouts))
        status = dnnl_primitive_desc_iterator_create(&choices, &operation, attr, engine, NULL);
    for (bool more = choices; more; more = !dnnl_primitive_desc_iterator_next(choices)) {
        *out = dnnl_primitive_desc_iterator_fetch(choices);
        if (is_gemm(*out))
            break;
        dnnl_primitive_desc_destroy(*out);
        *out = NULL;
    }
    dnnl_primitive_desc_iterator_destroy(choices);
    return status || *out ? status
                          : dnnl_primitive_desc_create(out, &operation, attr, engine, NULL);
}
#define describe_strided dnnl_memory_desc_init_by_strides
#define describe_tagged dnnl_memory_desc_init_by_tag
#define append_sum(ops) dnnl_post_ops_append_sum(ops, 1)
#endif

static dnnl_status_t describe_layout(dnnl_memory_desc_t *out, const struct layout *of)
{
    static const dnnl_format_tag_t strips[] = {dnnl_BA16a16b2a, dnnl_BA16a32b2a, dnnl_BA16a48b2a,
                                               dnnl_BA16a64b2a};
    dnnl_dims_t sizes = {of->rows, of->columns}, steps = {of->row_step, of->column_step};
    dnnl_data_type_t type = of->type == ELEMENT_BF16 ? dnnl_bf16 : dnnl_f32;
    if (of->row_step)
        return describe_strided(out, 2, sizes, type, steps);
    return describe_tagged(out, 2, sizes, type,
                           strips[strip_columns(of->columns) / STRIP_COLUMN_UNIT - 1]);
}

static dnnl_status_t describe_with(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                                   const struct shape *shape, dnnl_primitive_attr_t attr)
{
    dnnl_memory_desc_t layouts[3];
    for (int i = 0; i < 3; i++) {
        dnnl_status_t status = describe_layout(&layouts[i], &shape->operands[i]);
        if (status)
            return status;
    }
    return describe_matmul(out, engine, layouts, attr);
}

static dnnl_status_t describe(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                              const struct shape *shape)
{
    dnnl_primitive_attr_t attr = NULL;
    dnnl_post_ops_t after = NULL;
    dnnl_status_t status = dnnl_primitive_attr_create(&attr);
    status = status ? status : dnnl_post_ops_create(&after);
    if (!status && shape->mode == MATMUL_ADD)
        status = append_sum(after);
    status = status ? status : dnnl_primitive_attr_set_post_ops(attr, after);
    /* Otherwise every cached kernel would hold scratch memory of its own. */
    if (!status)
        status = dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user);
    status = status ? status : describe_with(out, engine, shape, attr);
    dnnl_post_ops_destroy(after);
    dnnl_primitive_attr_destroy(attr);
    return status;
}

static void kernel_clear(struct kernel *kernel)
{
    dnnl_primitive_destroy(kernel->primitive);
    for (int i = 0; i < ARGUMENT_COUNT; i++)
        dnnl_memory_destroy(kernel->arguments[i].memory);
    *kernel = (struct kernel){0};
}

static dnnl_status_t kernel_make(struct kernel *kernel, dnnl_engine_t engine,
                                 const struct shape *shape)
{
    static const int roles[ARGUMENT_COUNT] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                              DNNL_ARG_SCRATCHPAD};
    kernel_clear(kernel);
    kernel->shape = *shape;
    dnnl_primitive_desc_t description = NULL;
    dnnl_status_t status = describe(&description, engine, shape);
    for (int i = 0; !status && i < ARGUMENT_COUNT; i++) {
        __auto_type layout =
            dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md, roles[i]);
        kernel->arguments[i].arg = roles[i];
        status = dnnl_memory_create(&kernel->arguments[i].memory, layout, engine, DNNL_MEMORY_NONE);
        if (i == SCRATCH_ARGUMENT)
            kernel->scratch_bytes = dnnl_memory_desc_get_size(layout);
    }
    status = status ? status : dnnl_primitive_create(&kernel->primitive, description);
    dnnl_primitive_desc_destroy(description);
    return status;
}

/* The entry that holds this shape, or else the one to replace. */
static struct kernel *kernel_slot(struct worker *worker, const struct shape *shape)
{
    uint64_t key = shape->mode;
    for (int i = 0; i < 3; i++)
        key = random_at(key + shape->operands[i].rows, shape->operands[i].columns);
    struct kernel *set = worker->cache[key % CACHE_SETS], *oldest = set;
    for (struct kernel *kernel = set; kernel < set + CACHE_WAYS; kernel++) {
        if (memcmp(&kernel->shape, shape, sizeof *shape) == 0)
            return kernel;
        if (kernel->last_use < oldest->last_use)
            oldest = kernel;
    }
    return oldest;
}

static dnnl_status_t grow_scratch(struct worker *worker, size_t bytes)
{
    if (bytes <= worker->scratch_bytes)
        return dnnl_success;
    free(worker->scratch);
    worker->scratch_bytes = 0;
    worker->scratch = NULL;
    if (posix_memalign(&worker->scratch, 4096, bytes) != 0)
        return dnnl_out_of_memory;
    worker->scratch_bytes = bytes;
    return dnnl_success;
}

static dnnl_status_t run(struct matmuls *matmuls, const struct shape *shape,
                         const struct operand operands[3])
{
    struct worker *worker = &matmuls->workers[omp_get_thread_num() % matmuls->threads];
    struct kernel *kernel = kernel_slot(worker, shape);
    dnnl_status_t status = dnnl_success;
    if (memcmp(&kernel->shape, shape, sizeof *shape) != 0)
        status = kernel_make(kernel, matmuls->engine, shape);
    kernel->last_use = ++worker->uses;
    status = status ? status : grow_scratch(worker, kernel->scratch_bytes);
    for (int i = 0; !status && i < ARGUMENT_COUNT; i++) {
        void *data = i == SCRATCH_ARGUMENT ? worker->scratch : (void *)operands[i].data;
        status = dnnl_memory_set_data_handle(kernel->arguments[i].memory, data);
    }
    if (status)
        return status;
    status = dnnl_primitive_execute(kernel->primitive, worker->stream, ARGUMENT_COUNT,
                                    kernel->arguments);
    return status ? status : dnnl_stream_wait(worker->stream);
}

void matmul(struct matmuls *matmuls, struct operand a, struct operand b, struct operand c,
            enum matmul_mode mode)
{
    if (matmuls->failure)
        return;
    const struct operand operands[3] = {a, b, c};
    struct shape shape = {.mode = mode, .threads = omp_get_max_threads()};
    for (int i = 0; i < 3; i++) {
        struct operand of = operands[i];
        shape.operands[i] =
            (struct layout){of.type, of.rows, of.columns, of.row_step, of.column_step};
    }
    dnnl_status_t status = run(matmuls, &shape, operands);
    if (status)
        matmuls->failure = status;
}

int matmuls_check(const struct matmuls *matmuls, struct error *error)
{
    dnnl_status_t failure = matmuls->failure;
    return failure ? error_set(error, "oneDNN failed: %s", dnnl_status2str(failure)) : 0;
}

enum bf16_support matmul_bf16_support(void)
{
    if (has_instructions(dnnl_cpu_isa_avx512_core_amx))
        return BF16_AMX;
    return has_instructions(dnnl_cpu_isa_avx512_core_bf16) ? BF16_VECTORS : BF16_NONE;
}

struct matmuls *matmuls_create(int threads, struct error *error)
{
    struct matmuls *matmuls = xcalloc(1, sizeof *matmuls);
    matmuls->threads = threads;
    matmuls->workers = xcalloc(threads, sizeof *matmuls->workers);
    dnnl_status_t status = dnnl_engine_create(&matmuls->engine, dnnl_cpu, 0);
    for (int i = 0; !status && i < threads; i++)
        status = dnnl_stream_create(&matmuls->workers[i].stream, matmuls->engine,
                                    dnnl_stream_default_flags);
    matmuls->failure = status;
    if (matmuls_check(matmuls, error) == 0)
        return matmuls;
    matmuls_destroy(matmuls);
    return NULL;
}

void matmuls_destroy(struct matmuls *matmuls)
{
    if (!matmuls)
        return;
    for (int i = 0; i < matmuls->threads; i++) {
        struct worker *worker = &matmuls->workers[i];
        for (int entry = 0; entry < CACHE_SETS * CACHE_WAYS; entry++)
            kernel_clear(&worker->cache[entry / CACHE_WAYS][entry % CACHE_WAYS]);
        dnnl_stream_destroy(worker->stream);
        free(worker->scratch);
    }
    dnnl_engine_destroy(matmuls->engine);
    free(matmuls->workers);
    free(matmuls);
}
