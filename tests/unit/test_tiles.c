/* Products of random shapes on the bf16 kernels. Small whole numbers make every sum exact, and NaNs
 * around each matrix show any element that is read or written outside it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <omp.h>

#include "base/arena.h"
#include "trainer/cpu/dot.h"
#include "trainer/cpu/pack.h"
#include "trainer/cpu/tiles.h"

enum { MARGIN = 3 };

static uint64_t draws;
static struct arena arena;

static int between(int low, int high)
{
    return low + (int)(random_at(1, draws++) % (high - low + 1));
}

static float get(struct operand of, int row, int column)
{
    return element_get(operand_at(of, row, column), of.type, 0);
}

static struct operand random_matrix(enum element_type type, int rows, int columns)
{
    int step = columns + MARGIN;
    void *data = arena_array(&arena, (size_t)(rows + 1) * step, element_bytes(type));
    for (int at = 0; at < (rows + 1) * step; at++) {
        bool inside = at / step < rows && at % step < columns;
        element_set(data, type, at, inside ? (float)between(-3, 3) : NAN);
    }
    return (struct operand){data, type, rows, columns, step, 1};
}

static float *plain_sum(const struct factors *products, int count, float scale, struct operand c,
                        enum matmul_mode mode)
{
    float *sums = arena_array(&arena, (size_t)c.rows * c.columns, sizeof *sums);
    for (int at = 0; at < c.rows * c.columns; at++) {
        int row = at / c.columns, column = at % c.columns;
        float sum = 0;
        for (const struct factors *of = products; of < products + count; of++)
            for (int k = 0; k < of->a.columns; k++)
                sum += get(of->a, row, k) * get(of->b, k, column);
        sums[at] = scale * sum + (mode == MATMUL_ADD ? get(c, row, column) : 0);
    }
    return sums;
}

static void expect(struct operand c, const float *sums)
{
    for (int row = 0; row <= c.rows; row++) {
        for (int column = 0; column < c.row_step; column++) {
            float found = get(c, row, column), right = NAN;
            if (row < c.rows && column < c.columns)
                right = sums[row * c.columns + column];
            if (c.type == ELEMENT_BF16)
                right = bf16_to_float(bf16_from_float(right));
            if (found != right && !(isnan(found) && isnan(right)))
                fail_msg("[%d, %d] of %d by %d is %g, not %g", row, column, c.rows, c.columns,
                         found, right);
        }
    }
    arena_free(&arena);
}

static void need_bf16(void)
{
    if (matmul_bf16_support() == BF16_NONE)
        skip();
}

static struct cpu cpu_for(int threads, int rows)
{
    need_bf16();
    struct cpu cpu = {.threads = threads};
    omp_set_num_threads(threads);
    struct workload workload = {.rows = rows};
    struct block block = {0};
    tiles_lay_out(&cpu.tiles, &block, threads, &workload);
    uintptr_t room = (uintptr_t)arena_array(&arena, block.next + LINE_BYTES, 1);
    block.next = (room | (LINE_BYTES - 1)) + 1;
    tiles_lay_out(&cpu.tiles, &block, threads, &workload);
    return cpu;
}

/* Planned for any number of rows, so that some products take several blocks. */
static struct cpu random_cpu(void)
{
    int threads = between(1, 4);
    return cpu_for(threads, between(1, 80));
}

static void try_sum(struct cpu cpu, int rows, int columns, int count, int deepest)
{
    struct factors products[MAX_PRODUCTS];
    for (int p = 0; p < count; p++) {
        int depth = between(p ? 1 : deepest / 2, deepest);
        products[p].a = random_matrix(ELEMENT_BF16, rows, depth);
        products[p].b = between(0, 1) ? random_matrix(ELEMENT_BF16, depth, columns)
                                      : transposed(random_matrix(ELEMENT_BF16, columns, depth));
    }
    struct operand c = random_matrix(between(0, 1) ? ELEMENT_F32 : ELEMENT_BF16, rows, columns);
    enum matmul_mode mode = between(0, 1) ? MATMUL_ADD : MATMUL_SET;
    float scale = (float)between(1, 4) / 2, *sums = plain_sum(products, count, scale, c, mode);
    tiles_sum(&cpu, products, count, scale, c, mode);
    expect(c, sums);
}

static void sums_of_every_patch_shape_are_exact(void **state)
{
    (void)state;
    for (int trial = 0; trial < 200; trial++)
        try_sum(random_cpu(), between(1, 40), between(1, 150), between(1, MAX_PRODUCTS), 40);
}

static void sums_that_wait_between_passes_are_exact(void **state)
{
    (void)state;
    for (int trial = 0; trial < 8; trial++)
        try_sum(random_cpu(), between(2, 14), between(1, 140), between(1, 3), 6000);
    try_sum(random_cpu(), 3, 1100, 1, 6000);
}

/* With fewer threads running than pieces, their neighbours are sure to be behind. */
static void each_tile_is_made_once_when_threads_help_each_other(void **state)
{
    (void)state;
    for (int trial = 0; trial < 12; trial++) {
        struct cpu cpu = cpu_for(between(2, 6), 400);
        omp_set_num_threads(between(1, cpu.threads));
        if (trial % 6)
            try_sum(cpu, between(200, 400), between(1, 200), between(1, 2), 20);
        else
            try_sum(cpu, between(50, 80), between(260, 300), 1, 3400);
    }
}

static void plain_products_of_whole_and_partial_strips_are_exact(void **state)
{
    (void)state;
    need_bf16();
    for (int trial = 0; trial < 100; trial++) {
        int rows = between(1, 20), depth = between(1, 70), columns = 32 * between(1, 4);
        struct factors of = {random_matrix(ELEMENT_BF16, rows, depth),
                             random_matrix(ELEMENT_BF16, depth, columns)};
        struct operand c = random_matrix(trial % 4 ? ELEMENT_F32 : ELEMENT_BF16, rows, columns);
        struct operand right = packed(arena_array(&arena, 96 * 128, 2), depth, columns);
        pack(of.b, right, 0);
        enum matmul_mode mode = between(0, 1) ? MATMUL_ADD : MATMUL_SET;
        float *sums = plain_sum(&of, 1, 1, c, mode);
        dot_plain(of.a, right, c, mode);
        expect(c, sums);
    }
}

static void sums_over_rows_are_exact(void **state)
{
    (void)state;
    for (int trial = 0; trial < 12; trial++) {
        struct cpu cpu = random_cpu();
        int rows = between(1, 300), rank = trial % 2 ? between(90, 110) : between(1, 20);
        int columns = trial % 2 ? between(1, 70) : between(1000, 1100);
        struct operand low = random_matrix(ELEMENT_BF16, rows, rank);
        struct operand wide = random_matrix(ELEMENT_BF16, rows, columns);
        struct operand c = random_matrix(ELEMENT_F32, rank, columns);
        enum matmul_mode mode = between(0, 1) ? MATMUL_ADD : MATMUL_SET;
        float *sums = plain_sum(&(struct factors){transposed(low), wide}, 1, 1, c, mode);
        tiles_over_rows(&cpu, low, wide, c, mode);
        expect(c, sums);
    }
}

/* Attention depends on this where there is AMX. */
static void onednn_reads_the_packed_layout(void **state)
{
    (void)state;
    need_bf16();
    struct error error;
    omp_set_num_threads(1);
    struct matmuls *matmuls = matmuls_create(1, &error);
    for (int columns = 16; columns <= 144; columns += 16) {
        struct factors of = {random_matrix(ELEMENT_BF16, 32, 64),
                             random_matrix(ELEMENT_BF16, 64, columns)};
        struct operand c = random_matrix(ELEMENT_F32, 32, columns);
        struct operand right = packed(arena_array(&arena, 64 * 192, 2), 64, columns);
        pack(of.b, right, 0);
        float *sums = plain_sum(&of, 1, 1, c, MATMUL_ADD);
        matmul(matmuls, of.a, right, c, MATMUL_ADD);
        assert_int_equal(matmuls_check(matmuls, &error), 0);
        expect(c, sums);
    }
    matmuls_destroy(matmuls);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_of_every_patch_shape_are_exact),
        cmocka_unit_test(sums_that_wait_between_passes_are_exact),
        cmocka_unit_test(each_tile_is_made_once_when_threads_help_each_other),
        cmocka_unit_test(plain_products_of_whole_and_partial_strips_are_exact),
        cmocka_unit_test(sums_over_rows_are_exact),
        cmocka_unit_test(onednn_reads_the_packed_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
