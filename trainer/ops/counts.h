/* Arithmetic on counts of rows, columns and threads. */
#pragma once

static inline int larger(int a, int b)
{
    return a > b ? a : b;
}

static inline int smaller(int a, int b)
{
    return a < b ? a : b;
}

static inline int round_up(int value, int unit)
{
    return (value + unit - 1) / unit * unit;
}

static inline int pieces_of(int whole, int piece)
{
    return (whole + piece - 1) / piece;
}
