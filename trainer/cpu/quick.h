/* Cheaper arithmetic for the hot loops, exact enough for results that end up as bf16. */
#pragma once

#include "trainer/ops/element.h"

#define LOG2_E 1.44269504f

ELEMENT float higher(float a, float b)
{
    return a > b ? a : b;
}

/* 2^x for x up to 127; exactly 0 far enough down. For bf16 it is good to 1 part in 10^4. */
ELEMENT float quick_exp2(enum element_type type, float x)
{
    if (type == ELEMENT_F32) /* a mask of bits, where a condition would become a branch */
        return float_from_bits(float_to_bits(element_exp(x * (1 / LOG2_E))) &
                               -(uint32_t) !(x < -90));
    /* The bits of negative numbers grow with their size. `0 * x` brings a NaN back. */
    uint32_t bits = float_to_bits(x), floor = float_to_bits(-127);
    float clamped = float_from_bits(bits < floor ? bits : floor);
    float shifted = clamped + 0x1.8p23f, r = clamped - (shifted - 0x1.8p23f);
    float series = 1 + r * (0.69328293f + r * (0.24221096f + r * 0.05500893f));
    return float_from_bits(float_to_bits(series) + (float_to_bits(shifted) << 23)) + 0 * x;
}

/* A result of arithmetic as bf16, in the upper half. Among those, ties are too rare to matter, and
 * NaNs have no low bits to carry into the sign. */
ELEMENT uint32_t computed_bits(float value)
{
    return float_to_bits(value) + 0x8000;
}

/* element_set for the results of arithmetic. */
ELEMENT void computed_set(void *array, enum element_type type, size_t at, float value)
{
    if (type == ELEMENT_F32)
        ((float *)array)[at] = value;
    else
        ((uint16_t *)array)[at] = (uint16_t)(computed_bits(value) >> 16);
}
