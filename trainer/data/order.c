/* An epoch's order is a keyed permutation, so any position is found without the others: a Feistel
 * network over a power of four, applied again until the result is a sample's number. */
#include "trainer/data/order.h"

#include <xxhash.h>

/* Narrower networks shuffle tiny data sets unevenly. */
enum { ROUNDS = 8, MIN_HALF_BITS = 4 };

static uint64_t feistel(uint64_t seed, uint64_t epoch, int half_bits, uint64_t value)
{
    uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    uint64_t left = value >> half_bits, right = value & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t input[] = {seed, epoch, round, right};
        uint64_t mixed = left ^ (XXH3_64bits(input, sizeof input) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

static int64_t sample_at(const struct order *order, int64_t epoch, int64_t position)
{
    int half_bits = MIN_HALF_BITS;
    while ((order->samples - 1) >> half_bits >> half_bits)
        half_bits++;
    uint64_t value = (uint64_t)position;
    do
        value = feistel(order->seed, (uint64_t)epoch, half_bits, value);
    while (value >= (uint64_t)order->samples);
    return (int64_t)value;
}

int64_t order_steps_per_epoch(const struct order *order)
{
    return (order->samples + order->batch - 1) / order->batch;
}

int32_t order_batch(const struct order *order, int64_t step, int64_t *samples)
{
    int64_t steps = order_steps_per_epoch(order);
    int64_t first = step % steps * order->batch;
    int32_t count = 0;
    for (; count < order->batch && first + count < order->samples; count++)
        samples[count] = sample_at(order, step / steps, first + count);
    return count;
}
