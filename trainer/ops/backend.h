/* The op table: all that a model may ask of a device. trainer/ops/reference.c spells out what
 * each op computes, and `ddtrain selfcheck` compares a backend with it.
 *
 * Pointers are device memory, which the host never reads, unless they are marked "host". Ops run
 * in order and may return before they have run. They report no errors: the first one sticks, later
 * ops may do nothing, and `download` returns it. One thread uses a device. */
#pragma once

#include "trainer/ops/element.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"

/* Raised with every change to this table or the comm table, once a release has shipped them. */
#define BACKEND_VERSION 5

/* FP8 is for the frozen products alone; its activations are bf16. */
enum precision { PRECISION_F32, PRECISION_BF16, PRECISION_FP8 };

struct device_request {
    enum precision precision;
    int local_rank, local_ranks; /* which GPU to take; how many ranks share the host's memory */
    int threads;
};

/* The first member of a backend's own state. */
struct device {
    const struct backend *ops;
    char name[128];         /* for people: "NVIDIA H100 80GB HBM3" */
    enum element_type type; /* of every matrix: F32 or BF16 */
    size_t free_bytes;      /* what this rank may plan to use */
    int best_rows;          /* a micro-batch of more tokens is not worth its memory */
    int best_logit_rows;    /* the same for one chunk of the loss */
    bool shares_keys;       /* whether attention takes `shared_keys` */
};

/* Activations, row-major. `stride` counts elements; models make it a multiple of 8, and start a
 * matrix at a multiple of 256 bytes, unless it is a view of another's rows or columns. */
struct matrix {
    void *data; /* NULL where an optional matrix is left out */
    int rows, columns, stride;
};

/* Weights as they lie in a mapped file: row-major, any type, maybe unaligned. */
struct host_array {
    const void *data;
    enum element_type type;
};

enum { LINEAR_MAX_PARTS = 3 };

struct linear_part {
    int outputs;
    struct host_array weight; /* [outputs, inputs], frozen; outlives the linear */
    struct host_array bias;   /* [outputs], frozen, optional; all parts have one or none has */
    bool adapted;
    uint32_t adapter_id; /* for dropout_factor */
};

/* Projections of one input, side by side: q, k and v are one linear. For each adapted part,
 *     low = dropout(x) A^T        y = x W^T + bias + scale * low B^T
 * and `low` of the linear is those of its adapted parts, side by side. */
struct linear_spec {
    int inputs;
    int part_count;
    struct linear_part parts[LINEAR_MAX_PARTS];
    bool exact;       /* never FP8: the embedding and the head */
    bool lookup_only; /* used by `embed` alone */
    int rank;
    float scale, dropout;
    /* The f32 adapter: every adapted part's A [rank, inputs], then every B [outputs, rank]. */
    const float *values;
    float *gradients; /* the same layout; ops add to it */
};

struct linear_needs {
    size_t bytes; /* of device memory that linear_create will take */
    /* Models leave this many columns after each row of `x` in linear_forward and of `dy` in
     * linear_backward, as scratch: room to append the rank to the product's inner dimension. */
    int spare_columns;
};

/* Packed sequences: number i has the rows from starts[i] to just before starts[i + 1]. */
struct segments {
    int count;
    int longest;
    const int32_t *starts;      /* [count + 1], from 0 */
    const int32_t *host_starts; /* host: the same */
};

/* softmax(q k^T / sqrt(head_size)) v, each segment of queries with its segment of keys. Query head
 * h uses key head h / (heads / kv_heads). */
struct attention {
    int heads, kv_heads, head_size;
    /* The last query sees all keys, and each earlier query one key fewer. Only generation has
     * more keys than queries under this mask: one segment, forward only. */
    bool causal;
    struct segments queries, keys;
    /* So many of the first segment's keys also stand before those of every other segment, and count
     * towards the workload's `longest` there. */
    int shared_keys;
    struct matrix q, k, v; /* [rows, heads or kv_heads * head_size]; often views of one matrix */
    struct matrix out;
    float *statistics; /* [query rows * heads], in the backend's own layout: forward to backward */
};

/* y = (x - mean) / sqrt(variance + epsilon) * scale + shift, along each row. */
struct layer_norm {
    const float *scale, *shift; /* [columns] */
    float epsilon;
};

/* RMSNorm over the whole row, times `weight`. Then, in each head, elements 2i and 2i + 1 turn by
 * the row's angle i. */
struct qk_norm {
    const float *weight; /* [columns] */
    float epsilon;
    int head_size;
    const float *turns; /* [rows, head_size]: cosine and sine of each angle in turn; optional */
};

/* The largest calls that a run will make. */
struct workload {
    int rows;
    int segments, longest; /* how many at once, and the rows of one (of queries or of keys) */
    int heads, kv_heads, head_size;
    bool causal;
    int widest;       /* inputs or outputs of any linear that is not `exact` */
    int widest_parts; /* the same, with the inputs counted once for each part */
    int low_rank;     /* columns of any `low` */
    bool dropout;
    int logit_rows, vocabulary;
    int logit_inputs; /* for head_loss */
};

struct linear;

/* A SwiGLU between its two linears. The parts of `up` are the gates and the ups. */
struct gated {
    struct linear *up, *down;
    const uint64_t *row_keys;
    struct matrix gate_up, activated; /* the output of `up`, and the input of `down` */
    struct matrix up_low, down_low;
};

struct backend {
    int version;
    const char *name; /* as --device spells it */
    const struct comm_ops *comm;

    /* Fails, saying why, on hardware or a precision that it cannot serve. */
    struct device *(*open)(const struct device_request *request, struct error *error);
    void (*close)(struct device *device);

    /* Zeroed, aligned to 256 bytes. */
    void *(*allocate)(struct device *device, size_t bytes, struct error *error);
    /* Accepts NULL. */
    void (*release)(struct device *device, void *memory);
    void (*zero)(struct device *device, void *memory, size_t bytes);
    /* `host` may be reused as soon as this returns. */
    void (*upload)(struct device *device, void *memory, const void *host, size_t bytes);
    /* Waits for all earlier ops. */
    int (*download)(struct device *device, void *host, const void *memory, size_t bytes,
                    struct error *error);

    /* For the memory plan: the backend's own scratch. `reserve` takes it, before any op runs and
     * again for a new workload, so that no op runs out of memory later. */
    size_t (*workspace_bytes)(struct device *device, const struct workload *workload);
    int (*reserve)(struct device *device, const struct workload *workload, struct error *error);
    /* Optional: the addresses that it may take for code which it compiles as it goes, over so many
     * micro-batches of different shapes. */
    size_t (*code_bytes)(struct device *device, double shapes);

    /* Reads no weight, and neither `values` nor `gradients`. */
    struct linear_needs (*linear_needs)(struct device *device, const struct linear_spec *spec);
    /* Copies the spec and loads the frozen weights, in whatever form suits the device. */
    struct linear *(*linear_create)(struct device *device, const struct linear_spec *spec,
                                    struct error *error);
    /* Accepts NULL. */
    void (*linear_destroy)(struct device *device, struct linear *linear);
    /* Called before the first use of an adapted linear, and whenever `values` have changed. */
    void (*linear_refresh)(struct device *device, struct linear *linear);
    /* Writes `y` and `low`, which is left out when no part is adapted and is otherwise the
     * backend's to read. `row_keys` [rows] feed dropout_factor; NULL turns dropout off. */
    void (*linear_forward)(struct device *device, struct linear *linear, struct matrix x,
                           const uint64_t *row_keys, struct matrix low, struct matrix y);
    /* Writes `dx` (optional), adds to B's gradient, and replaces `low` by its gradient. */
    void (*linear_backward)(struct device *device, struct linear *linear, struct matrix dy,
                            const uint64_t *row_keys, struct matrix low, struct matrix dx);
    /* Adds to A's gradient. It is a second op so that `x` need not be kept: the backward op of
     * whatever made `x` makes it again on the way. */
    void (*linear_backward_a)(struct device *device, struct linear *linear, struct matrix x,
                              const uint64_t *row_keys, struct matrix d_low);
    /* Row i of `out` is row ids[i] of the weight of an exact linear with one part. */
    void (*embed)(struct device *device, struct linear *table, const int32_t *ids,
                  struct matrix out);

    /* Row i of `to` is row picks[i] of `from`, zeros if that is negative, row i if picks is NULL.
     */
    void (*gather)(struct device *device, struct matrix from, const int32_t *picks,
                   struct matrix to);

    /* sum = x + branch, y = RMSNorm(sum) * weight. Without `branch` (optional), x is the sum and
     * `sum` is not written. `sum` may be `x`, and `y` may be `branch`. */
    void (*norm_forward)(struct device *device, struct matrix x, struct matrix branch,
                         const float *weight, float epsilon, struct matrix sum, struct matrix y);
    /* Adds the gradient of `sum` to `d_sum`, and replaces `dy` by y. */
    void (*norm_backward)(struct device *device, struct matrix sum, const float *weight,
                          float epsilon, struct matrix dy, struct matrix d_sum);

    /* Turns elements i and i + head_size / 2 of each head of each row, in place. `table` is
     * [position, head_size]: the cosines, then the sines. Backward is the inverse turn. */
    void (*rope)(struct device *device, struct matrix heads, int head_size,
                 const int32_t *positions, const float *table, bool inverse);

    void (*attention_forward)(struct device *device, const struct attention *attention);
    /* After attention_forward with the same argument. Writes dq, dk and dv. */
    void (*attention_backward)(struct device *device, const struct attention *attention,
                               struct matrix d_out, struct matrix dq, struct matrix dk,
                               struct matrix dv);

    /* `gate_up` is [rows, 2 * y.columns], the gates first. */
    void (*swiglu_forward)(struct device *device, struct matrix gate_up, struct matrix y);
    /* Replaces `gate_up` by its gradient, and `dy` by y. */
    void (*swiglu_backward)(struct device *device, struct matrix gate_up, struct matrix dy);
    /* Optional shortcuts for the runs of ops in gated.h. They may decline, by returning false. */
    bool (*gated_forward)(struct device *device, const struct gated *gated, struct matrix y);
    bool (*gated_backward)(struct device *device, const struct gated *gated, struct matrix dx);

    /* Adds the rows' cross-entropies to `*loss`. With `backward`, replaces the logits by the
     * gradient of that sum. Optional beside head_loss. */
    void (*cross_entropy)(struct device *device, struct matrix logits, const int32_t *targets,
                          bool backward, double *loss);

    /* sum = x + gate * branch, y = LayerNorm(sum). `gate` is [columns], or NULL for ones. Without
     * `branch` (optional), x is the sum and `sum` is not written. `sum` may be `x`, and `y` may be
     * `branch`. */
    void (*layer_norm_forward)(struct device *device, struct matrix x, struct matrix branch,
                               const float *gate, struct layer_norm norm, struct matrix sum,
                               struct matrix y);
    /* Adds the gradient of `sum` to `d_sum`, and replaces `dy` by y. With a `gate` (optional), it
     * also writes d_branch = gate * d_sum. */
    void (*layer_norm_backward)(struct device *device, struct matrix sum, const float *gate,
                                struct layer_norm norm, struct matrix dy, struct matrix d_sum,
                                struct matrix d_branch);

    void (*qk_norm_forward)(struct device *device, struct matrix x, struct qk_norm norm,
                            struct matrix y);
    /* Replaces `dy` by the gradient of x. */
    void (*qk_norm_backward)(struct device *device, struct matrix x, struct qk_norm norm,
                             struct matrix dy);

    /* activation_value on each element. `y` may be `x`. */
    void (*activate)(struct device *device, enum activation kind, struct matrix x, struct matrix y);
    /* Of the tanh GELU. Replaces `x` by its gradient, and `dy` by y. */
    void (*gelu_backward)(struct device *device, struct matrix x, struct matrix dy);

    /* `sum` may be `a`. */
    void (*add)(struct device *device, struct matrix a, struct matrix b, struct matrix sum);

    /* Adds the mean of (y - target)^2 over all elements to `*loss`. `targets` is [rows, columns],
     * without gaps. With `backward`, replaces y by the gradient of that mean. */
    void (*squared_error)(struct device *device, struct matrix y, const float *targets,
                          bool backward, double *loss);

    /* Sets `*sum`, to the same bits on every device of this backend: ranks must clip alike. */
    void (*sum_squares)(struct device *device, const float *values, size_t count, double *sum);
    /* adamw_update on each element. */
    void (*adamw)(struct device *device, struct adamw_step step, size_t count,
                  const float *gradients, float *values, float *means, float *squares);

    /* Optional, for an exact linear with one part and no bias or adapter: linear_forward,
     * cross_entropy, and with `backward` linear_backward into `x`, without holding the logits. */
    void (*head_loss)(struct device *device, struct linear *head, struct matrix x,
                      const int32_t *targets, bool backward, double *loss);
};

/* The one symbol of a module, which is installed as ddlora-NAME.so. */
extern __attribute__((visibility("default"))) const struct backend ddlora_backend;

static inline int linear_outputs(const struct linear_spec *spec)
{
    int outputs = 0;
    for (int p = 0; p < spec->part_count; p++)
        outputs += spec->parts[p].outputs;
    return outputs;
}

static inline int linear_low_columns(const struct linear_spec *spec)
{
    int columns = 0;
    for (int p = 0; p < spec->part_count; p++)
        columns += spec->parts[p].adapted ? spec->rank : 0;
    return columns;
}

/* Where a part starts: in y, in `low`, and in the adapter. */
struct part_place {
    int output, low;
    size_t a, b;
};

/* With part_count as the part, `b` is the length of the whole adapter. */
static inline struct part_place linear_place(const struct linear_spec *spec, int part)
{
    struct part_place place = {0, 0, 0, (size_t)linear_low_columns(spec) * spec->inputs};
    for (int p = 0; p < part; p++) {
        int rank = spec->parts[p].adapted ? spec->rank : 0;
        place.output += spec->parts[p].outputs;
        place.low += rank;
        place.a += (size_t)rank * spec->inputs;
        place.b += (size_t)rank * spec->parts[p].outputs;
    }
    return place;
}

static inline struct matrix matrix_columns(const struct device *device, struct matrix whole,
                                           int first, int count)
{
    whole.data = (char *)whole.data + first * element_bytes(device->type);
    whole.columns = count;
    return whole;
}

static inline struct matrix matrix_rows(const struct device *device, struct matrix whole, int first,
                                        int count)
{
    whole.data = (char *)whole.data + (size_t)first * whole.stride * element_bytes(device->type);
    whole.rows = count;
    return whole;
}

#ifdef __cplusplus
}
#endif
