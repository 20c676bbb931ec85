/* The math of single elements, written once for the host and for CUDA kernels. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define ELEMENT static __host__ __device__ __forceinline__
#else
#define ELEMENT static inline __attribute__((always_inline))
#endif

/* F16 is only ever read from files. */
enum element_type { ELEMENT_F32, ELEMENT_BF16, ELEMENT_F16 };

ELEMENT size_t element_bytes(enum element_type type)
{
    return type == ELEMENT_F32 ? 4 : 2;
}

ELEMENT float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ELEMENT uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ELEMENT float bf16_to_float(uint16_t value)
{
    return float_from_bits((uint32_t)value << 16);
}

/* To nearest, ties to even. */
ELEMENT uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16);
}

ELEMENT float f16_to_float(uint16_t value)
{
    uint32_t sign = (uint32_t)(value & 0x8000) << 16;
    uint32_t rest = (uint32_t)(value & 0x7fff) << 13;
    if ((value & 0x7c00) == 0x7c00)
        return float_from_bits(sign | 0x7f800000 | rest);
    return float_from_bits(sign | float_to_bits(float_from_bits(rest) * 0x1p112f));
}

/* e^x to about one part in 10^7, for finite x. On the host it is a polynomial, because a loop that
 * calls libm is not vectorised, and it saturates at e^-64 and e^64, well clear of slow subnormals.
 */
ELEMENT float element_exp(float x)
{
#ifdef __CUDA_ARCH__
    return __expf(x);
#else
    /* Clamped as an integer, or GCC makes branches of it. `lost` keeps a NaN from vanishing. */
    uint32_t size = float_to_bits(x) & 0x7fffffff, limit = float_to_bits(64);
    float lost = 0 * x;
    x = float_from_bits((float_to_bits(x) & 0x80000000) | (size < limit ? size : limit));
    float shifted = x * 1.44269504f + 0x1.8p23f; /* the low bits now hold round(x / ln 2) */
    float n = shifted - 0x1.8p23f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
    return series * float_from_bits((float_to_bits(shifted) + 127) << 23) + lost;
#endif
}

ELEMENT float swiglu_value(float gate, float up)
{
    return gate / (1 + element_exp(-gate)) * up;
}

struct swiglu_gradient {
    float value, d_gate, d_up;
};

ELEMENT struct swiglu_gradient swiglu_slopes(float gate, float up, float d_value)
{
    float sigmoid = 1 / (1 + element_exp(-gate));
    float silu = gate * sigmoid;
    struct swiglu_gradient slopes = {silu * up, d_value * up * (sigmoid + silu * (1 - sigmoid)),
                                     d_value * silu};
    return slopes;
}

enum activation { ACTIVATION_GELU_TANH, ACTIVATION_GELU_ERF, ACTIVATION_SILU };

/* The tanh GELU of x is x times this, as (1 + tanh(u)) / 2 is the sigmoid of 2u. */
ELEMENT float gelu_share(float x)
{
    return 1 / (1 + element_exp(-x * (1.59576912f + 0.0713548163f * x * x)));
}

ELEMENT float gelu_slope(float x, float share)
{
    return share + x * share * (1 - share) * (1.59576912f + 3 * 0.0713548163f * x * x);
}

ELEMENT float activation_value(enum activation kind, float x)
{
    if (kind == ACTIVATION_GELU_TANH)
        return x * gelu_share(x);
    return kind == ACTIVATION_SILU ? swiglu_value(x, 1) : 0.5f * x * (1 + erff(0.707106781f * x));
}

ELEMENT void rotate_pair(float *first, float *second, float cosine, float sine)
{
    float turned = *first * cosine - *second * sine;
    *second = *second * cosine + *first * sine;
    *first = turned;
}

/* Counter-based randomness: draw number `counter` of the SplitMix64 stream seeded with `key`. A
 * draw may serve as the key of a further stream. */
ELEMENT uint64_t random_at(uint64_t key, uint64_t counter)
{
    uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return z ^ (z >> 31);
}

/* In [0, 1). */
ELEMENT float random_unit(uint64_t key, uint64_t counter)
{
    return (float)(int32_t)(random_at(key, counter) >> 40) * 0x1p-24f;
}

/* What dropout multiplies one input of one adapter by. */
ELEMENT float dropout_factor(uint64_t row_key, uint32_t adapter_id, int column, float rate)
{
    bool dropped = random_unit(row_key, (uint64_t)adapter_id << 32 | (uint32_t)column) < rate;
    return dropped ? 0 : 1 / (1 - rate);
}

struct adamw_step {
    float gradient_scale; /* normalisation and clipping together */
    float beta1, beta2, epsilon;
    float decay;       /* 1 - lr * weight decay */
    float step_size;   /* lr / (1 - beta1^t) */
    float root_unbias; /* 1 / sqrt(1 - beta2^t) */
};

ELEMENT void adamw_update(struct adamw_step step, float gradient, float *value, float *mean,
                          float *square)
{
    gradient *= step.gradient_scale;
    *mean += (1 - step.beta1) * (gradient - *mean);
    *square = step.beta2 * *square + (1 - step.beta2) * gradient * gradient;
    float spread = sqrtf(*square) * step.root_unbias + step.epsilon;
    *value = *value * step.decay - step.step_size * *mean / spread;
}

/* Element `at` of an array of any type and alignment. */
ELEMENT float element_get(const void *array, enum element_type type, size_t at)
{
    if (type == ELEMENT_F32) {
        float value;
        memcpy(&value, (const char *)array + 4 * at, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)array + 2 * at, sizeof half);
    return type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

/* For aligned F32 and BF16 arrays. */
ELEMENT void element_set(void *array, enum element_type type, size_t at, float value)
{
    if (type == ELEMENT_F32)
        ((float *)array)[at] = value;
    else
        ((uint16_t *)array)[at] = bf16_from_float(value);
}
