/* The gradient of a head's input is the mean of its weights under the softmax, less the target's.
 * That mean is found as attention finds its own: a chunk of the vocabulary at a time, fading what
 * has been summed whenever a larger logit comes. The target is kept out of all sums, so that a loss
 * near zero and its gradient are not left to the difference of two roundings. */
#include "trainer/cpu/loss.h"

#include <stdlib.h>

#include "trainer/cpu/linear.h"
#include "trainer/cpu/product.h"
#include "trainer/cpu/quick.h"
#include "trainer/cpu/rows.h"
#include "trainer/ops/block.h"

enum { CHUNK_WORDS = 2048 };
/* Sums that run side by side. GCC would give a reduction of its own only half a vector. */
enum { LANES = 128 };

/* One row's softmax so far. A word's weight is e^(logit - top). */
struct softmax {
    float top, others, target_logit;
};

static struct softmax *start_softmaxes(int rows)
{
    struct softmax *all = xcalloc(rows, sizeof *all);
    for (int row = 0; row < rows; row++)
        all[row].top = -INFINITY;
    return all;
}

/* Replaces logits by their weights. `target` may lie outside them. Returns what earlier weights
 * are to be multiplied by. */
ELEMENT float weigh(enum element_type type, struct softmax *softmax, void *logits, int count,
                    int target)
{
    float top = softmax->top, sum = 0, tops[LANES], sums[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++)
        tops[lane] = top;
    for (int first = 0; first < count; first += LANES)
#pragma omp simd
        for (int lane = 0; lane < smaller(LANES, count - first); lane++)
            tops[lane] = higher(element_get(logits, type, first + lane), tops[lane]);
#pragma omp simd reduction(max : top)
    for (int lane = 0; lane < LANES; lane++)
        top = higher(tops[lane], top);
    if (target >= 0 && target < count) {
        softmax->target_logit = element_get(logits, type, target);
        element_set(logits, type, target, -1e30f);
    }
    for (int first = 0; first < count; first += LANES) {
#pragma omp simd
        for (int lane = 0; lane < smaller(LANES, count - first); lane++) {
            float logit = element_get(logits, type, first + lane);
            float weight = quick_exp2(type, (logit - top) * LOG2_E);
            computed_set(logits, type, first + lane, weight);
            sums[lane] += weight;
        }
    }
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    float fade = expf(softmax->top - top);
    softmax->others = softmax->others * fade + sum;
    softmax->top = top;
    return fade;
}

VECTORISED static float weigh_row(enum element_type type, struct softmax *softmax, void *logits,
                                  int count, int target)
{
    return BY_TYPE(weigh, type, softmax, logits, count, target);
}

static float total_weight(struct softmax softmax)
{
    return softmax.others + expf(softmax.target_logit - softmax.top);
}

/* In row order, so that the result does not depend on timing. Frees the softmaxes. */
static void add_losses(struct softmax *all, int rows, double *loss)
{
    for (int row = 0; row < rows; row++)
        *loss += (all[row].top - all[row].target_logit) + logf(total_weight(all[row]));
    free(all);
}

struct room {
    void *weights; /* [rows, CHUNK_WORDS] */
    float *sums;   /* [rows, inputs] */
    size_t bytes;
};

static struct room room_at(const struct cpu *cpu, void *start, size_t rows, int words, int inputs)
{
    struct block block = {.next = (uintptr_t)start};
    struct room room;
    room.weights =
        block_array(&block, rows * smaller(words, CHUNK_WORDS), element_bytes(cpu->device.type));
    room.sums = block_array(&block, rows * inputs, sizeof(float));
    room.bytes = block.next - (uintptr_t)start;
    return room;
}

size_t cpu_loss_workspace(const struct cpu *cpu, const struct workload *workload)
{
    return room_at(cpu, NULL, workload->logit_rows, workload->vocabulary, workload->logit_inputs)
        .bytes;
}

ELEMENT void write_slopes(enum element_type type, int count, struct softmax softmax,
                          const float *sums, const void *target, void *dx)
{
    float share = 1 / total_weight(softmax);
#pragma omp simd
    for (int i = 0; i < count; i++)
        computed_set(dx, type, i,
                     (sums[i] - softmax.others * element_get(target, type, i)) * share);
}

VECTORISED static void write_slopes_row(enum element_type type, int count, struct softmax softmax,
                                        const float *sums, const void *target, void *dx)
{
    BY_TYPE(write_slopes, type, count, softmax, sums, target, dx);
}

void cpu_head_loss(struct device *device, struct linear *head, struct matrix x,
                   const int32_t *targets, bool backward, double *loss)
{
    struct cpu *cpu = cpu_of(device);
    struct operand words = cpu_linear_weight(head, 0);
    struct room room = room_at(cpu, cpu->workspace, x.rows, words.rows, x.columns);
    struct operand sums = dense(room.sums, ELEMENT_F32, x.rows, x.columns);
    struct softmax *all = start_softmaxes(x.rows);
    for (int first = 0; first < words.rows; first += CHUNK_WORDS) {
        struct operand chunk = operand_rows(words, first, smaller(CHUNK_WORDS, words.rows - first));
        struct operand weights = dense(room.weights, device->type, x.rows, chunk.rows);
        product(cpu, operand_of(device, x), transposed(chunk), weights, MATMUL_SET);
#pragma omp parallel for
        for (int row = 0; row < x.rows; row++) {
            float fade = weigh_row(device->type, &all[row], operand_at(weights, row, 0), chunk.rows,
                                   targets[row] - first);
            if (backward && first && fade != 1)
                cpu_scale(operand_rows(sums, row, 1), fade);
        }
        if (backward)
            product(cpu, weights, chunk, sums, first ? MATMUL_ADD : MATMUL_SET);
    }
    if (backward) {
#pragma omp parallel for
        for (int row = 0; row < x.rows; row++)
            write_slopes_row(device->type, x.columns, all[row], operand_at(sums, row, 0),
                             operand_at(words, targets[row], 0), row_at(device, x, row));
    }
    add_losses(all, x.rows, loss);
}
