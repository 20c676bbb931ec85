#include "tests/unit/unit.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "trainer/data/order.h"

/* The caller frees it. */
static int64_t *epoch_of(const struct order *order, int64_t epoch)
{
    int64_t *samples = xcalloc((size_t)order->samples, sizeof *samples);
    int64_t steps = order_steps_per_epoch(order), count = 0;
    for (int64_t step = 0; step < steps; step++) {
        int32_t got = order_batch(order, epoch * steps + step, samples + count);
        assert_true(got == order->batch || (got > 0 && step == steps - 1));
        count += got;
    }
    assert_int_equal(count, order->samples);
    return samples;
}

TEST(every_epoch_has_every_sample_once)
{
    uint64_t seed = 1;
    for (int64_t count = 1; count < 1100; count += count < 300 ? 1 : 181) {
        struct order order = {test_random(&seed, 99), count, 1 + (int32_t)test_random(&seed, 40)};
        int64_t *samples = epoch_of(&order, (int64_t)test_random(&seed, 5));
        char *seen = xcalloc((size_t)count, 1);
        for (int64_t i = 0; i < count; i++) {
            assert_in_range(samples[i], 0, count - 1);
            assert_false(seen[samples[i]]++);
        }
        free(seen);
        free(samples);
    }
}

static int agreements(struct order a, int64_t epoch_a, struct order b, int64_t epoch_b)
{
    int64_t *first = epoch_of(&a, epoch_a), *second = epoch_of(&b, epoch_b);
    int count = 0;
    for (int64_t i = 0; i < a.samples; i++)
        count += first[i] == second[i];
    free(first);
    free(second);
    return count;
}

TEST(the_order_depends_on_seed_and_epoch_but_not_on_the_batch)
{
    struct order order = {7, 1000, 32};
    assert_int_equal(agreements(order, 2, (struct order){7, 1000, 5}, 2), 1000);
    assert_in_range(agreements(order, 0, order, 1), 0, 8);
    assert_in_range(agreements(order, 0, (struct order){8, 1000, 32}, 0), 0, 8);
    assert_in_range(agreements(order, 1, (struct order){8, 1000, 32}, 0), 0, 8);
}

TEST(a_tiny_set_is_shuffled_evenly)
{
    enum { COUNT = 3, EPOCHS = 3000 };
    int pairs[COUNT][COUNT] = {0};
    for (int64_t epoch = 0; epoch < EPOCHS; epoch++) {
        int64_t samples[COUNT];
        order_batch(&(struct order){0, COUNT, COUNT}, epoch, samples);
        pairs[samples[0]][samples[1]]++;
    }
    for (int first = 0; first < COUNT; first++)
        for (int step = 1; step < COUNT; step++)
            assert_in_range(pairs[first][(first + step) % COUNT], 420, 580);
}

/* A checkpoint holds only its step, so another order would skip and repeat samples on resuming. */
TEST(the_order_is_the_same_in_every_version)
{
    int64_t samples[3];
    order_batch(&(struct order){42, 10000000000, 3}, 5000000000, samples);
    assert_memory_equal(samples, ((int64_t[]){7775142445, 2502109323, 7099454421}), sizeof samples);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_epoch_has_every_sample_once),
        cmocka_unit_test(the_order_depends_on_seed_and_epoch_but_not_on_the_batch),
        cmocka_unit_test(a_tiny_set_is_shuffled_evenly),
        cmocka_unit_test(the_order_is_the_same_in_every_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
