#include "trainer/cpu/softmax.h"

#include "trainer/cpu/cpu.h"
#include "trainer/cpu/pack.h"
#include "trainer/cpu/quick.h"

/* Queries are taken a strip at a time, so that what each of them carries stays in registers. */
enum { LANES = STRIP_COLUMNS };

/* Where the right operand has `key`, which is even, for the strip from `query`. */
ELEMENT void *right_at(enum element_type type, const struct tile *tile, int key, int query)
{
    if (type == ELEMENT_F32)
        return (float *)tile->right + key * tile->queries + query;
    return (uint16_t *)tile->right + query * tile->keys + key * LANES;
}

ELEMENT void set_right(enum element_type type, void *right, int step, int lane, float even,
                       float odd)
{
    if (type == ELEMENT_F32) {
        ((float *)right)[lane] = even;
        ((float *)right)[step + lane] = odd;
    } else {
        ((uint32_t *)right)[lane] = computed_bits(even) >> 16 | (computed_bits(odd) & 0xffff0000);
    }
}

ELEMENT void forward_strip(enum element_type type, const struct tile *tile, int query,
                           float *restrict tops, float *restrict sums, float *restrict fades)
{
    int step = tile->queries, keys = tile->keys;
    float factor = tile->factor, top[LANES], sum[LANES];
    const float *scores = tile->scores + query;
    memcpy(top, scores, sizeof top);
    for (const float *four = scores; four < scores + keys * step; four += 4 * step)
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            top[i] = higher(top[i], higher(higher(four[i], four[step + i]),
                                           higher(four[2 * step + i], four[3 * step + i])));
#pragma omp simd
    for (int i = 0; i < LANES; i++) {
        top[i] = higher(top[i] * factor, tops[i]);
        fades[i] = quick_exp2(ELEMENT_F32, tops[i] - top[i]);
        sum[i] = sums[i] * fades[i];
    }
    for (int key = 0; key < keys; key += 2, scores += 2 * step) {
        void *right = right_at(type, tile, key, query);
#pragma omp simd
        for (int i = 0; i < LANES; i++) {
            float even = quick_exp2(type, scores[i] * factor - top[i]);
            float odd = quick_exp2(type, scores[step + i] * factor - top[i]);
            set_right(type, right, step, i, even, odd);
            sum[i] += even + odd;
        }
    }
    memcpy(tops, top, sizeof top);
    memcpy(sums, sum, sizeof sum);
}

VECTORISED static void forward_tile(const struct tile *tile, float *top, float *sum, float *fade)
{
    for (int at = 0; at < tile->queries; at += LANES)
        BY_TYPE(forward_strip, tile->type, tile, at, top + at, sum + at, fade + at);
}

void softmax_forward(const struct tile *tile, float *top, float *sum, float *fade)
{
    forward_tile(tile, top, sum, fade);
}

ELEMENT void backward_pair(enum element_type type, const struct tile *tile, int key, int query,
                           const float *log_sums, const float *means)
{
    int step = tile->queries;
    size_t at = (size_t)key * step + query;
    float factor = tile->factor;
    const float *scores = tile->scores + at, *slopes = tile->slopes + at;
    char *shares = (char *)tile->left_shares + at * element_bytes(type);
    char *left = (char *)tile->left_slopes + at * element_bytes(type);
    void *right = right_at(type, tile, key, query);
#pragma omp simd
    for (int i = 0; i < LANES; i++) {
        float even = quick_exp2(type, scores[i] * factor - log_sums[i]);
        float odd = quick_exp2(type, scores[step + i] * factor - log_sums[i]);
        computed_set(shares, type, i, even);
        computed_set(shares + step * element_bytes(type), type, i, odd);
        even *= slopes[i] - means[i];
        odd *= slopes[step + i] - means[i];
        computed_set(left, type, i, even);
        computed_set(left + step * element_bytes(type), type, i, odd);
        set_right(type, right, step, i, even, odd);
    }
}

VECTORISED static void backward_tile(const struct tile *tile, const float *log_sums,
                                     const float *mean_slopes)
{
    for (int key = 0; key < tile->keys; key += 2)
        for (int at = 0; at < tile->queries; at += LANES)
            BY_TYPE(backward_pair, tile->type, tile, key, at, log_sums + at, mean_slopes + at);
}

void softmax_backward(const struct tile *tile, const float *log_sums, const float *mean_slopes)
{
    backward_tile(tile, log_sums, mean_slopes);
}
