/* Operands are copied into each thread's scratch and padded with zeros to whole units, so that
 * oneDNN sees few shapes. Scores lie as [key, query], so that the softmax's maximum and sum run
 * down the lanes of a vector and never across them. The statistics are each query's log-sum-exp, as
 * [head, row]. */
#include "trainer/cpu/attention.h"

#include <omp.h>

#include "trainer/cpu/quick.h"
#include "trainer/cpu/rows.h"

enum { UNIT = 32, MAX_QUERIES = 128, MAX_KEYS = 256 };

/* One thread's scratch. What is not `float` has the device's type. */
struct scratch {
    char *k, *v;                 /* [keys, head_size] */
    float *dk, *dv;              /* the same */
    char *q, *d_out;             /* [MAX_QUERIES, head_size] */
    float *total;                /* the same: the output, or dq */
    float *scores, *slopes;      /* [MAX_KEYS, MAX_QUERIES] */
    char *shares, *share_slopes; /* the same */
    size_t bytes;
};

/* One head of one segment, and the block of its queries that is being worked on. */
struct task {
    struct cpu *cpu;
    const struct attention *attention;
    struct scratch scratch;
    enum element_type type;
    int size;
    float scale;
    int head, first_query, queries, first_key, keys;
    int block, rows, height; /* the block's first query, its real rows, and those padded */
    float top[MAX_QUERIES], sum[MAX_QUERIES];
};

static void *carve(uintptr_t *next, size_t count)
{
    uintptr_t piece = *next;
    *next += (count * sizeof(float) + 63) / 64 * 64;
    return (void *)piece;
}

static struct scratch scratch_at(uintptr_t start, int longest, int size)
{
    size_t per_key = (size_t)round_up(longest, UNIT) * size, per_query = MAX_QUERIES * size;
    uintptr_t next = start;
    struct scratch scratch;
    scratch.q = carve(&next, per_query);
    scratch.d_out = carve(&next, per_query);
    scratch.total = carve(&next, per_query);
    scratch.scores = carve(&next, MAX_QUERIES * MAX_KEYS);
    scratch.slopes = carve(&next, MAX_QUERIES * MAX_KEYS);
    scratch.shares = carve(&next, MAX_QUERIES * MAX_KEYS);
    scratch.share_slopes = carve(&next, MAX_QUERIES * MAX_KEYS);
    scratch.k = carve(&next, per_key);
    scratch.v = carve(&next, per_key);
    scratch.dk = carve(&next, per_key);
    scratch.dv = carve(&next, per_key);
    scratch.bytes = next - start;
    return scratch;
}

/* The threads' scratch, then dk and dv for each query head. */
size_t cpu_attention_workspace(const struct cpu *cpu, const struct workload *workload)
{
    size_t per_head = (size_t)workload->rows * workload->heads * workload->head_size;
    return cpu->threads * scratch_at(0, workload->longest, workload->head_size).bytes +
           2 * per_head * element_bytes(cpu->device.type);
}

static struct scratch scratch_of(const struct cpu *cpu, const struct attention *at, int thread)
{
    size_t bytes = scratch_at(0, at->keys.longest, at->head_size).bytes;
    return scratch_at((uintptr_t)cpu->workspace + thread * bytes, at->keys.longest, at->head_size);
}

static void *head_row(const struct task *task, struct matrix matrix, int head, int row)
{
    const struct device *device = &task->cpu->device;
    return row_at(device, matrix_columns(device, matrix, head * task->size, task->size), row);
}

static void pack(const struct task *task, char *to, struct matrix from, int head, int first,
                 int count)
{
    size_t bytes = task->size * element_bytes(task->type);
    for (int row = 0; row < count; row++)
        memcpy(to + row * bytes, head_row(task, from, head, first + row), bytes);
    memset(to + count * bytes, 0, (round_up(count, UNIT) - count) * bytes);
}

static void unpack(const struct task *task, const float *from, struct matrix to, int first,
                   int count)
{
    for (int row = 0; row < count; row++)
        cpu_convert(head_row(task, to, task->head, first + row), task->type,
                    (struct host_array){from + (size_t)row * task->size, ELEMENT_F32}, task->size);
}

static void task_start(struct task *task, struct cpu *cpu, const struct attention *at, int number)
{
    int segment = number / at->heads;
    const int32_t *queries = at->queries.starts + segment, *keys = at->keys.starts + segment;
    *task = (struct task){.cpu = cpu,
                          .attention = at,
                          .scratch = scratch_of(cpu, at, omp_get_thread_num()),
                          .type = cpu->device.type,
                          .size = at->head_size,
                          .scale = 1 / sqrtf(at->head_size),
                          .head = number % at->heads,
                          .first_query = queries[0],
                          .queries = queries[1] - queries[0],
                          .first_key = keys[0],
                          .keys = keys[1] - keys[0]};
    int kv_head = task->head / (at->heads / at->kv_heads);
    pack(task, task->scratch.k, at->k, kv_head, task->first_key, task->keys);
    pack(task, task->scratch.v, at->v, kv_head, task->first_key, task->keys);
}

static bool next_block(struct task *task)
{
    /* Under the causal mask a tall block computes many scores only to drop them. */
    int limit = task->attention->causal && task->queries <= 512 ? MAX_QUERIES / 2 : MAX_QUERIES;
    task->block += task->rows;
    task->rows = smaller(limit, task->queries - task->block);
    task->height = round_up(task->rows, UNIT);
    pack(task, task->scratch.q, task->attention->q, task->head, task->first_query + task->block,
         task->rows);
    return task->rows > 0;
}

static int keys_seen(const struct task *task, int row)
{
    int later_queries = task->queries - 1 - (task->block + row);
    return task->keys - (task->attention->causal ? later_queries : 0);
}

/* The number of keys in the tile that starts at key `first`; 0 or less after the last tile. */
static int tile_width(const struct task *task, int first)
{
    return smaller(MAX_KEYS, round_up(keys_seen(task, task->rows - 1), UNIT) - first);
}

/* The first row of the block that sees a key. */
static int first_viewer(const struct task *task, int key)
{
    if (task->attention->causal)
        return key + 1 - keys_seen(task, 0);
    return key < task->keys ? 0 : task->height;
}

static struct operand key_tile(const struct task *task, const void *all, enum element_type type,
                               int first, int width)
{
    size_t skipped = (size_t)first * task->size * element_bytes(type);
    return dense((const char *)all + skipped, type, width, task->size);
}

static struct operand per_query(const struct task *task, const void *data, enum element_type type)
{
    return dense(data, type, task->height, task->size);
}

static float *statistics_of(const struct task *task)
{
    return task->attention->statistics + (size_t)task->head * task->attention->q.rows +
           task->first_query + task->block;
}

/* A mask of bits, where a condition would become a branch around the work that made the value. */
ELEMENT float kept_if(bool condition, float value)
{
    return float_from_bits(float_to_bits(value) & -(uint32_t)condition);
}

ELEMENT void scale_total(struct task *task, int row, float factor)
{
    float *total = task->scratch.total + row * task->size;
#pragma omp simd
    for (int i = 0; i < task->size; i++)
        total[i] *= factor;
}

ELEMENT void raise_tops(const struct task *task, int first, int width, float *top)
{
    int height = task->height;
    for (int key = 0; key < width; key++) {
        const float *scores = task->scratch.scores + key * height;
        int viewer = first_viewer(task, first + key);
#pragma omp simd
        for (int row = 0; row < height; row++) {
            float score = scores[row], best = top[row];
            top[row] = ((row >= viewer) & (score > best)) ? score : best;
        }
    }
}

/* One step of the online softmax. */
ELEMENT void soften(enum element_type type, struct task *task, int first, int width)
{
    int height = task->height;
    float scale = task->scale, top[MAX_QUERIES], sum[MAX_QUERIES];
    for (int row = 0; row < height; row++)
        top[row] = first ? task->top[row] : -INFINITY;
    raise_tops(task, first, width, top);
    for (int row = 0; row < height; row++) {
        bool risen = first && top[row] != task->top[row];
        float fade = risen ? element_exp((task->top[row] - top[row]) * scale) : 1;
        if (risen)
            scale_total(task, row, fade);
        sum[row] = first ? task->sum[row] * fade : 0;
    }
    for (int key = 0; key < width; key++) {
        const float *scores = task->scratch.scores + key * height;
        char *shares = task->scratch.shares + key * height * element_bytes(type);
        int viewer = first_viewer(task, first + key);
#pragma omp simd
        for (int row = 0; row < height; row++) {
            float share =
                kept_if(row >= viewer, softmax_exp(type, (scores[row] - top[row]) * scale));
            computed_set(shares, type, row, share);
            sum[row] += share;
        }
    }
    memcpy(task->top, top, height * sizeof *top);
    memcpy(task->sum, sum, height * sizeof *sum);
}

VECTORISED static void soften_tile(struct task *task, int first, int width)
{
    BY_TYPE(soften, task->type, task, first, width);
}

VECTORISED static void forward_block(struct task *task)
{
    struct products *products = task->cpu->products;
    const struct scratch *own = &task->scratch;
    enum element_type type = task->type;
    for (int first = 0, width; (width = tile_width(task, first)) > 0; first += width) {
        product(products, key_tile(task, own->k, type, first, width),
                transposed(per_query(task, own->q, type)),
                dense(own->scores, ELEMENT_F32, width, task->height), PRODUCT_SET);
        soften_tile(task, first, width);
        product(products, transposed(dense(own->shares, type, width, task->height)),
                key_tile(task, own->v, type, first, width),
                per_query(task, own->total, ELEMENT_F32), first ? PRODUCT_ADD : PRODUCT_SET);
    }
    for (int row = 0; row < task->rows; row++) {
        scale_total(task, row, 1 / task->sum[row]);
        statistics_of(task)[row] = task->top[row] * task->scale + logf(task->sum[row]);
    }
    unpack(task, own->total, task->attention->out, task->first_query + task->block, task->rows);
}

void cpu_attention_forward(struct device *device, const struct attention *attention)
{
#pragma omp parallel
    {
        omp_set_num_threads(1);
#pragma omp for schedule(dynamic)
        for (int number = 0; number < attention->queries.count * attention->heads; number++) {
            struct task task;
            task_start(&task, cpu_of(device), attention, number);
            while (next_block(&task))
                forward_block(&task);
        }
    }
}

/* Leaves each query's log-sum in `top`, and in `sum` its d_out . out: its shares' mean slope. */
ELEMENT void mean_slopes(enum element_type type, struct task *task)
{
    memset(task->top, 0, sizeof task->top);
    memset(task->sum, 0, sizeof task->sum);
    memcpy(task->top, statistics_of(task), task->rows * sizeof(float));
    for (int row = 0; row < task->rows; row++) {
        const char *d_out = task->scratch.d_out + row * task->size * element_bytes(type);
        const void *out =
            head_row(task, task->attention->out, task->head, task->first_query + task->block + row);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < task->size; i++)
            sum += element_get(d_out, type, i) * element_get(out, type, i);
        task->sum[row] = sum;
    }
}

VECTORISED static void mean_slopes_block(struct task *task)
{
    BY_TYPE(mean_slopes, task->type, task);
}

ELEMENT void differentiate(enum element_type type, struct task *task, int first, int width)
{
    int height = task->height;
    float scale = task->scale;
    const float *log_sums = task->top, *means = task->sum;
    for (int key = 0; key < width; key++) {
        const float *scores = task->scratch.scores + key * height;
        const float *slopes = task->scratch.slopes + key * height;
        char *shares = task->scratch.shares + key * height * element_bytes(type);
        char *share_slopes = task->scratch.share_slopes + key * height * element_bytes(type);
        int viewer = first_viewer(task, first + key);
#pragma omp simd
        for (int row = 0; row < height; row++) {
            float share =
                kept_if(row >= viewer, softmax_exp(type, scores[row] * scale - log_sums[row]));
            computed_set(shares, type, row, share);
            computed_set(share_slopes, type, row, share * (slopes[row] - means[row]) * scale);
        }
    }
}

VECTORISED static void differentiate_tile(struct task *task, int first, int width)
{
    BY_TYPE(differentiate, task->type, task, first, width);
}

static void backward_block(struct task *task, struct matrix d_out, struct matrix dq)
{
    struct products *products = task->cpu->products;
    const struct scratch *own = &task->scratch;
    enum element_type type = task->type;
    pack(task, own->d_out, d_out, task->head, task->first_query + task->block, task->rows);
    mean_slopes_block(task);
    struct operand q = per_query(task, own->q, type), d_block = per_query(task, own->d_out, type);
    for (int first = 0, width; (width = tile_width(task, first)) > 0; first += width) {
        struct operand k = key_tile(task, own->k, type, first, width);
        struct operand d_scores = dense(own->share_slopes, type, width, task->height);
        product(products, k, transposed(q), dense(own->scores, ELEMENT_F32, width, task->height),
                PRODUCT_SET);
        product(products, key_tile(task, own->v, type, first, width), transposed(d_block),
                dense(own->slopes, ELEMENT_F32, width, task->height), PRODUCT_SET);
        differentiate_tile(task, first, width);
        product(products, dense(own->shares, type, width, task->height), d_block,
                key_tile(task, own->dv, ELEMENT_F32, first, width), PRODUCT_ADD);
        product(products, d_scores, q, key_tile(task, own->dk, ELEMENT_F32, first, width),
                PRODUCT_ADD);
        product(products, transposed(d_scores), k, per_query(task, own->total, ELEMENT_F32),
                first ? PRODUCT_ADD : PRODUCT_SET);
    }
    unpack(task, own->total, dq, task->first_query + task->block, task->rows);
}

static void backward_task(struct task *task, struct matrix d_out, struct matrix dq,
                          struct matrix dk, struct matrix dv)
{
    size_t bytes = (size_t)round_up(task->keys, UNIT) * task->size * sizeof(float);
    memset(task->scratch.dk, 0, bytes);
    memset(task->scratch.dv, 0, bytes);
    while (next_block(task))
        backward_block(task, d_out, dq);
    unpack(task, task->scratch.dk, dk, task->first_key, task->keys);
    unpack(task, task->scratch.dv, dv, task->first_key, task->keys);
}

ELEMENT void sum_groups(enum element_type type, const struct attention *at, const char *from,
                        char *to)
{
    int group = at->heads / at->kv_heads, size = at->head_size;
    size_t bytes = size * element_bytes(type);
    for (int kv_head = 0; kv_head < at->kv_heads; kv_head++, to += bytes) {
        memcpy(to, from + kv_head * group * bytes, bytes);
        for (int member = 1; member < group; member++) {
            const char *next = from + (kv_head * group + member) * bytes;
#pragma omp simd
            for (int i = 0; i < size; i++)
                element_set(to, type, i, element_get(to, type, i) + element_get(next, type, i));
        }
    }
}

VECTORISED static void sum_groups_row(enum element_type type, const struct attention *at,
                                      const char *from, char *to)
{
    BY_TYPE(sum_groups, type, at, from, to);
}

void cpu_attention_backward(struct device *device, const struct attention *attention,
                            struct matrix d_out, struct matrix dq, struct matrix dk,
                            struct matrix dv)
{
    struct cpu *cpu = cpu_of(device);
    /* Each query head makes its own dk and dv, so threads share nothing and the order is fixed. */
    int width = attention->heads * attention->head_size;
    struct matrix both = {scratch_of(cpu, attention, cpu->threads).q, 2 * dk.rows, width, width};
    struct matrix head_dk = matrix_rows(device, both, 0, dk.rows);
    struct matrix head_dv = matrix_rows(device, both, dk.rows, dk.rows);
#pragma omp parallel
    {
        omp_set_num_threads(1);
#pragma omp for schedule(dynamic)
        for (int number = 0; number < attention->queries.count * attention->heads; number++) {
            struct task task;
            task_start(&task, cpu, attention, number);
            backward_task(&task, d_out, dq, head_dk, head_dv);
        }
#pragma omp for
        for (int row = 0; row < dk.rows; row++) {
            sum_groups_row(device->type, attention, row_at(device, head_dk, row),
                           row_at(device, dk, row));
            sum_groups_row(device->type, attention, row_at(device, head_dv, row),
                           row_at(device, dv, row));
        }
    }
}
