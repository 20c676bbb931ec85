/* Cheaper arithmetic for the hot loops, exact enough for results that end up as bf16. */
#pragma once

#include "trainer/ops/element.h"

/* e^x for x up to about 0. For bf16 it is good to 6 parts in 10^5. */
ELEMENT float softmax_exp(enum element_type type, float x)
{
    if (type == ELEMENT_F32)
        return element_exp(x);
    /* The bits of negative numbers grow with their size. */
    uint32_t bits = float_to_bits(x), floor = float_to_bits(-64);
    float clamped = float_from_bits(bits < floor ? bits : floor);
    float shifted = clamped * 1.44269504f + 0x1.8p23f;
    float r = clamped - (shifted - 0x1.8p23f) * 0.693147181f, square = r * r;
    float series = 1 + r + square * (0.5f + r * (1.0f / 6) + square * (1.0f / 24));
    return float_from_bits(float_to_bits(series) + (float_to_bits(shifted) << 23)) + 0 * x;
}

/* element_set for the results of arithmetic, among which ties are too rare to matter, and whose
 * NaNs have no low bits to carry into the sign. */
ELEMENT void computed_set(void *array, enum element_type type, size_t at, float value)
{
    if (type == ELEMENT_F32)
        ((float *)array)[at] = value;
    else
        ((uint16_t *)array)[at] = (uint16_t)((float_to_bits(value) + 0x8000) >> 16);
}
