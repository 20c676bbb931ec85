/* Attention as cuDNN graphs. cuDNN matches them to its fused engines by their form, so the order
 * and the types of the operations are not ours to simplify. */
#pragma once

#include "trainer/cuda/graph.h"

/* The indices of graph_run's pointers. */
enum attention_argument {
    /* bf16, [batch * length, heads or kv_heads * head_size] */
    ARGUMENT_Q = 1,
    ARGUMENT_K,
    ARGUMENT_V,
    ARGUMENT_OUT,
    ARGUMENT_D_OUT,
    ARGUMENT_DQ,
    ARGUMENT_DK,
    ARGUMENT_DV,
    /* f32, [batch, heads, queries], or [rows, heads] if ragged */
    ARGUMENT_STATISTICS,
    /* Scratch of the backward graph: like the statistics, like dq in f32, and if ragged like dk
     * and dv with a head for each query head. */
    ARGUMENT_ROW_SUMS,
    ARGUMENT_DQ_SUMS,
    ARGUMENT_EACH_DK,
    ARGUMENT_EACH_DV,
    /* If masked: int32, [batch] */
    ARGUMENT_QUERY_LENGTHS,
    ARGUMENT_KEY_LENGTHS,
    /* If ragged: int64, [batch + 1], in elements */
    ARGUMENT_Q_OFFSETS,
    ARGUMENT_K_OFFSETS,
    ARGUMENT_V_OFFSETS,
    ARGUMENT_OUT_OFFSETS,
    ARGUMENT_STATISTICS_OFFSETS,
    /* f32 on the host: 1 / sqrt(head_size), one, and minus infinity twice */
    ARGUMENT_SCALE,
    ARGUMENT_ONE,
    ARGUMENT_PADDING_FILL,
    ARGUMENT_CAUSAL_FILL,
};

/* Of the matrices. */
static inline bool attention_is_like_keys(int argument)
{
    return argument == ARGUMENT_K || argument == ARGUMENT_V || argument >= ARGUMENT_DK;
}

/* All ints, so that two can be compared with memcmp. */
struct attention_shape {
    int backward, causal;
    int masked; /* entries may be shorter than `queries` and `keys` */
    int ragged; /* and lie end to end; their rows have no gaps */
    int batch, queries, keys;
    int heads, kv_heads, head_size;
    int strides[ARGUMENT_STATISTICS]; /* between rows, by argument */
};

/* A bound on the workspace that cuDNN asks for. */
size_t attention_graph_workspace_bytes(const struct attention_shape *shape);

struct graph *attention_graph(const struct attention_shape *shape, struct graph_target target,
                              struct error *error);
