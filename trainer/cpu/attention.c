/* A task is one key head of one segment. The query heads that share it are interleaved into one run
 * of queries, so that a block of them spans few positions and the causal mask wastes little. Blocks
 * and tiles are copied into the thread's scratch and padded with zeros, so that oneDNN sees few
 * shapes. The statistics are each query's log-sum-exp, as [key head, row, head in the group]. */
#include "trainer/cpu/attention.h"

#include <omp.h>
#include <stdlib.h>

#include "trainer/cpu/dot.h"
#include "trainer/cpu/fetch.h"
#include "trainer/cpu/pack.h"
#include "trainer/cpu/quick.h"
#include "trainer/cpu/softmax.h"

enum { KEY_UNIT = 32, QUERY_UNIT = 64, MAX_KEYS = 192, MAX_QUERIES = 256 };
enum { TILE_SCORES = MAX_KEYS * MAX_QUERIES, MAX_PARTS = 8, FEW_QUERIES = 4096, ROWS_AHEAD = 16 };

/* One thread's scratch. What is not `float` has the device's type. */
struct scratch {
    char *k, *v;                /* [keys, head_size] */
    float *dk, *dv;             /* the same */
    char *q, *d_out, *packs[4]; /* [queries, head_size] */
    float *across, *total;      /* the output or dq, as [head_size, queries] and transposed */
    char *turned;               /* k or v, with each tile transposed */
    struct tile tile;
    size_t bytes;
};

/* With the block of queries that is being worked on. */
struct task {
    struct cpu *cpu;
    const struct attention *attention;
    struct scratch scratch;
    enum element_type type;
    int size, group, kv_head;
    int first_row, queries, first_key, keys, shared_keys;
    int turned_keys;
    int part, parts, turns;  /* in each turn it takes one of `parts` blocks */
    int block_queries;       /* of a whole block */
    int block, real, padded; /* the block's first query, and how many it has */
};

static void *carve(uintptr_t *next, size_t count, enum element_type type)
{
    uintptr_t piece = *next;
    *next += (count * element_bytes(type) + 63) / 64 * 64;
    return (void *)piece;
}

static struct scratch scratch_at(uintptr_t start, enum element_type type, int longest, int size)
{
    size_t per_key = (size_t)round_up(longest, KEY_UNIT) * size;
    size_t per_query = MAX_QUERIES * (size_t)round_up(size, STRIP_COLUMNS);
    uintptr_t next = start;
    struct scratch own = {.tile = {.type = type, .factor = LOG2_E / sqrtf(size)}};
    own.q = carve(&next, per_query, type);
    own.d_out = carve(&next, per_query, type);
    for (size_t i = 0; i < COUNT_OF(own.packs); i++)
        own.packs[i] = carve(&next, per_query, type);
    own.across = carve(&next, per_query, ELEMENT_F32);
    own.total = carve(&next, per_query, ELEMENT_F32);
    own.tile.scores = carve(&next, TILE_SCORES, ELEMENT_F32);
    own.tile.slopes = carve(&next, TILE_SCORES, ELEMENT_F32);
    own.tile.left_shares = carve(&next, TILE_SCORES, type);
    own.tile.left_slopes = carve(&next, TILE_SCORES, type);
    own.tile.right = carve(&next, TILE_SCORES, type);
    own.k = carve(&next, per_key, type);
    own.v = carve(&next, per_key, type);
    own.turned = carve(&next, per_key, type);
    own.dk = carve(&next, per_key, ELEMENT_F32);
    own.dv = carve(&next, per_key, ELEMENT_F32);
    own.bytes = next - start;
    return own;
}

size_t cpu_attention_workspace(const struct cpu *cpu, const struct workload *workload)
{
    return cpu->threads *
           scratch_at(0, cpu->device.type, workload->longest, workload->head_size).bytes;
}

static struct scratch own_scratch(const struct cpu *cpu, int size)
{
    size_t bytes = scratch_at(0, cpu->device.type, cpu->longest, size).bytes;
    return scratch_at((uintptr_t)cpu->workspace + omp_get_thread_num() * bytes, cpu->device.type,
                      cpu->longest, size);
}

/* Tasks are split where there are too few of them to keep the threads level. */
static int count_parts(const struct cpu *cpu, const struct attention *at)
{
    int tasks = at->queries.count * at->kv_heads, parts = 1;
    int blocks = at->queries.longest * (at->heads / at->kv_heads) / MAX_QUERIES;
    while (parts < smaller(blocks, MAX_PARTS) &&
           tasks * parts * 10 < round_up(tasks * parts, cpu->threads) * 9)
        parts++;
    return parts;
}

static void *head_at(const struct task *task, struct matrix matrix, int row, int head)
{
    size_t at = (size_t)row * matrix.stride + (size_t)head * task->size;
    return (char *)matrix.data + at * element_bytes(task->type);
}

static void *key_at(const struct task *task, struct matrix matrix, int key)
{
    int row = key < task->shared_keys ? key : task->first_key + key - task->shared_keys;
    return head_at(task, matrix, row, task->kv_head);
}

/* Of the block. */
static void *query_at(const struct task *task, struct matrix matrix, int query)
{
    query += task->block;
    return head_at(task, matrix, task->first_row + query / task->group,
                   task->kv_head * task->group + query % task->group);
}

typedef void *locate_fn(const struct task *task, struct matrix matrix, int number);

/* One head's rows lie too far apart for the processor to see them coming. */
ELEMENT void *fetching_ahead(const struct task *task, locate_fn *at, struct matrix matrix,
                             int number, int count)
{
    if (number + ROWS_AHEAD < count)
        fetch_bytes(at(task, matrix, number + ROWS_AHEAD), task->size * element_bytes(task->type));
    return at(task, matrix, number);
}

ELEMENT void copy_in(const struct task *task, char *to, locate_fn *at, struct matrix from, int real,
                     int padded)
{
    size_t bytes = task->size * element_bytes(task->type);
    for (int i = 0; i < real; i++)
        memcpy(to + i * bytes, fetching_ahead(task, at, from, i, real), bytes);
    memset(to + real * bytes, 0, (padded - real) * bytes);
}

/* The first `added` rows are added to what is there. */
ELEMENT void copy_out(enum element_type type, const struct task *task, const float *from,
                      float factor, locate_fn *at, struct matrix to, int count, int added)
{
    for (int row = 0, size = task->size; row < count; row++, from += size) {
        void *target = fetching_ahead(task, at, to, row, count);
        if (row < added)
#pragma omp simd
            for (int i = 0; i < size; i++)
                computed_set(target, type, i, element_get(target, type, i) + from[i] * factor);
        else
#pragma omp simd
            for (int i = 0; i < size; i++)
                computed_set(target, type, i, from[i] * factor);
    }
}

static void task_start(struct task *task, struct cpu *cpu, const struct attention *at, int number,
                       int parts)
{
    int segment = number / parts / at->kv_heads, group = at->heads / at->kv_heads;
    const int32_t *rows = at->queries.starts + segment, *keys = at->keys.starts + segment;
    int shared_keys = segment ? at->shared_keys : 0;
    *task = (struct task){.cpu = cpu,
                          .attention = at,
                          .scratch = own_scratch(cpu, at->head_size),
                          .type = cpu->device.type,
                          .size = at->head_size,
                          .group = group,
                          .kv_head = number / parts % at->kv_heads,
                          .first_row = rows[0],
                          .queries = (rows[1] - rows[0]) * group,
                          .first_key = keys[0],
                          .keys = shared_keys + keys[1] - keys[0],
                          .shared_keys = shared_keys,
                          .part = number % parts,
                          .parts = parts};
    /* Under the causal mask a large block computes many scores only to drop them. */
    task->block_queries = at->causal && task->queries < FEW_QUERIES ? MAX_QUERIES / 2 : MAX_QUERIES;
    int padded = round_up(task->keys, KEY_UNIT);
    copy_in(task, task->scratch.k, key_at, at->k, task->keys, padded);
    copy_in(task, task->scratch.v, key_at, at->v, task->keys, padded);
}

static bool next_block(struct task *task)
{
    /* Dealt to and fro, since under the causal mask each block is more work than the last. */
    int turn = task->turns++, place = turn % 2 ? task->parts - 1 - task->part : task->part;
    task->block = (turn * task->parts + place) * task->block_queries;
    task->real = smaller(task->block_queries, task->queries - task->block);
    if (task->real <= 0)
        return false;
    task->padded = task->scratch.tile.queries = round_up(task->real, QUERY_UNIT);
    copy_in(task, task->scratch.q, query_at, task->attention->q, task->real, task->padded);
    return true;
}

/* Sizes the tile that starts at key `first`, if the block sees that far. */
static bool next_tile(struct task *task, int first)
{
    int later_rows = (task->queries - task->block - task->real) / task->group;
    int seen = task->keys - (task->attention->causal ? later_rows : 0);
    task->scratch.tile.keys = smaller(MAX_KEYS, round_up(seen, KEY_UNIT) - first);
    return task->scratch.tile.keys > 0;
}

/* The first query of the block that sees a key. */
static int first_viewer(const struct task *task, int key)
{
    if (task->attention->causal)
        return task->queries - (task->keys - key) * task->group - task->block;
    return key < task->keys ? 0 : task->padded;
}

static struct operand key_tile(const struct task *task, const void *all, enum element_type type,
                               int first)
{
    return operand_rows(dense(all, type, 0, task->size), first, task->scratch.tile.keys);
}

static struct operand per_score(const struct task *task, const void *data, enum element_type type)
{
    return dense(data, type, task->scratch.tile.keys, task->padded);
}

static struct operand per_query(const struct task *task, const void *data)
{
    return dense(data, task->type, task->padded, task->size);
}

static struct operand as_right(struct operand plain, void *room)
{
    if (plain.type == ELEMENT_F32)
        return plain;
    struct operand right = packed(room, plain.rows, plain.columns);
    pack(plain, right, 0);
    return right;
}

static void multiply(const struct task *task, struct operand left, struct operand right,
                     struct operand c, enum matmul_mode mode)
{
    if (task->cpu->uses_dot)
        dot_plain(left, right, c, mode);
    else
        matmul(task->cpu->matmuls, left, right, c, mode);
}

VECTORISED static void find_scores(const struct task *task, struct operand q_right, int first)
{
    const struct tile *tile = &task->scratch.tile;
    multiply(task, key_tile(task, task->scratch.k, task->type, first), q_right,
             per_score(task, tile->scores, ELEMENT_F32), MATMUL_SET);
    for (int key = tile->keys - 1, blind; key >= 0; key--) {
        if ((blind = smaller(first_viewer(task, first + key), task->padded)) <= 0)
            break;
        float *scores = tile->scores + key * task->padded;
#pragma omp simd
        for (int i = 0; i < blind; i++)
            scores[i] = HIDDEN_SCORE;
    }
}

/* across += (a tile of `all`)^T right. Each block sees at least the keys that the last one did, so
 * only a tile that has grown is turned again. */
static void add_across(struct task *task, const char *all, int first)
{
    const struct scratch *own = &task->scratch;
    void *room = operand_at(key_tile(task, own->turned, task->type, first), 0, 0);
    struct operand turned = dense(room, task->type, task->size, own->tile.keys);
    if (first + own->tile.keys > task->turned_keys) {
        transpose(key_tile(task, all, task->type, first), room);
        task->turned_keys = first + own->tile.keys;
    }
    multiply(task, turned, tile_right(&own->tile),
             dense(own->across, ELEMENT_F32, task->size, task->padded),
             first ? MATMUL_ADD : MATMUL_SET);
}

ELEMENT void scale_across(const struct task *task, const float *factors)
{
    for (int row = 0, count = task->padded; row < task->size; row++) {
        float *across = task->scratch.across + row * count;
#pragma omp simd
        for (int i = 0; i < count; i++)
            across[i] *= factors[i];
    }
}

ELEMENT void write_across(const struct task *task, float factor, struct matrix to)
{
    const struct scratch *own = &task->scratch;
    transpose(dense(own->across, ELEMENT_F32, task->size, task->padded), own->total);
    BY_TYPE(copy_out, task->type, task, own->total, factor, query_at, to, task->real, 0);
}

static float *statistics_of(const struct task *task)
{
    size_t row = (size_t)task->kv_head * task->attention->q.rows + task->first_row;
    return task->attention->statistics + row * task->group + task->block;
}

VECTORISED static void forward_block(struct task *task)
{
    const struct scratch *own = &task->scratch;
    struct operand q = as_right(transposed(per_query(task, own->q)), own->packs[0]);
    float top[MAX_QUERIES], sum[MAX_QUERIES] = {0}, factors[MAX_QUERIES] = {0};
    for (int i = 0; i < MAX_QUERIES; i++)
        top[i] = HIDDEN_SCORE;
    for (int first = 0; next_tile(task, first); first += own->tile.keys) {
        find_scores(task, q, first);
        softmax_forward(&own->tile, top, sum, factors);
        if (first)
            scale_across(task, factors);
        add_across(task, own->v, first);
    }
#pragma omp simd
    for (int i = 0; i < task->padded; i++)
        factors[i] = 1 / sum[i];
    scale_across(task, factors);
    write_across(task, 1, task->attention->out);
    for (int i = 0; i < task->real; i++)
        statistics_of(task)[i] = top[i] + log2f(sum[i]);
}

void cpu_attention_forward(struct device *device, const struct attention *attention)
{
    int parts = count_parts(cpu_of(device), attention);
    int tasks = attention->queries.count * attention->kv_heads * parts;
#pragma omp parallel
    {
        omp_set_num_threads(1);
#pragma omp for schedule(dynamic) nowait
        for (int number = 0; number < tasks; number++) {
            struct task task;
            task_start(&task, cpu_of(device), attention, number, parts);
            while (next_block(&task))
                forward_block(&task);
        }
    }
}

/* Each query's d_out . out: the mean slope of its shares. */
ELEMENT void find_means(enum element_type type, const struct task *task, float *means)
{
    for (int query = 0, size = task->size; query < task->real; query++) {
        const char *d_out = task->scratch.d_out + query * size * element_bytes(type);
        const void *out = fetching_ahead(task, query_at, task->attention->out, query, task->real);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < size; i++)
            sum += element_get(d_out, type, i) * element_get(out, type, i);
        means[query] = sum;
    }
}

VECTORISED static void backward_block(struct task *task, struct matrix d_out, struct matrix dq)
{
    const struct scratch *own = &task->scratch;
    const struct tile *tile = &own->tile;
    enum element_type type = task->type;
    float log_sums[MAX_QUERIES] = {0}, means[MAX_QUERIES] = {0};
    copy_in(task, own->d_out, query_at, d_out, task->real, task->padded);
    memcpy(log_sums, statistics_of(task), task->real * sizeof *log_sums);
    BY_TYPE(find_means, type, task, means);
    struct operand q = as_right(per_query(task, own->q), own->packs[0]);
    struct operand q_turned = as_right(transposed(per_query(task, own->q)), own->packs[1]);
    struct operand d = as_right(per_query(task, own->d_out), own->packs[2]);
    struct operand d_turned = as_right(transposed(per_query(task, own->d_out)), own->packs[3]);
    for (int first = 0; next_tile(task, first); first += tile->keys) {
        find_scores(task, q_turned, first);
        multiply(task, key_tile(task, own->v, type, first), d_turned,
                 per_score(task, tile->slopes, ELEMENT_F32), MATMUL_SET);
        softmax_backward(tile, log_sums, means);
        multiply(task, per_score(task, tile->left_shares, type), d,
                 key_tile(task, own->dv, ELEMENT_F32, first), MATMUL_ADD);
        multiply(task, per_score(task, tile->left_slopes, type), q,
                 key_tile(task, own->dk, ELEMENT_F32, first), MATMUL_ADD);
        add_across(task, own->k, first);
    }
    write_across(task, 1 / sqrtf(task->size), dq);
}

static void backward_task(struct task *task, struct matrix d_out, struct matrix dq)
{
    size_t bytes = (size_t)round_up(task->keys, KEY_UNIT) * task->size * sizeof(float);
    memset(task->scratch.dk, 0, bytes);
    memset(task->scratch.dv, 0, bytes);
    while (next_block(task))
        backward_block(task, d_out, dq);
}

/* After every earlier task's, since some of them have the same keys. */
VECTORISED static void write_key_slopes(const struct task *task, struct matrix dk, struct matrix dv)
{
    const struct scratch *own = &task->scratch;
    int added = task->part ? task->keys : task->shared_keys;
    BY_TYPE(copy_out, task->type, task, own->dk, 1 / sqrtf(task->size), key_at, dk, task->keys,
            added);
    BY_TYPE(copy_out, task->type, task, own->dv, 1, key_at, dv, task->keys, added);
}

void cpu_attention_backward(struct device *device, const struct attention *attention,
                            struct matrix d_out, struct matrix dq, struct matrix dk,
                            struct matrix dv)
{
    int parts = count_parts(cpu_of(device), attention);
    int tasks = attention->queries.count * attention->kv_heads * parts;
#pragma omp parallel
    {
        omp_set_num_threads(1);
#pragma omp for schedule(dynamic) ordered nowait
        for (int number = 0; number < tasks; number++) {
            struct task task;
            task_start(&task, cpu_of(device), attention, number, parts);
            backward_task(&task, d_out, dq);
#pragma omp ordered
            write_key_slopes(&task, dk, dv);
        }
    }
}
