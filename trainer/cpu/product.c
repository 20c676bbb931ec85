/* oneDNN does all the multiplying. With AVX-512's bf16 it is handed tiles that are already packed
 * and in the cache: left to itself, it spends a fifth of a step on copies, and can neither take a
 * view of some columns nor join several terms in one pass over the result. */
#include "trainer/cpu/product.h"

#include <omp.h>

#include "trainer/cpu/pack.h"
#include "trainer/cpu/quick.h"

enum { PANEL_COLUMNS = 2048 };
/* A thread makes a block of the result, a slice of the depth at a time. Within the slice it packs a
 * panel of columns, which fills half a second-level cache, and runs each tile of rows past it. The
 * kernel takes six rows at once. */
enum { BLOCK_ROWS = 1152, BLOCK_COLUMNS = 2048, MAX_DEPTH = 2304, MAX_TOKEN_DEPTH = 512 };
enum { PACKED_ELEMENTS = 264 << 10, MAX_PACKED_COLUMNS = 1024, TILE_ROWS = 96, ROW_UNIT = 6 };

struct scratch {
    uint16_t left[BLOCK_ROWS * MAX_DEPTH], right[PACKED_ELEMENTS];
    float sums[BLOCK_ROWS * BLOCK_COLUMNS];
};

struct span {
    int first, count;
};

/* One thread's part of a product. The terms lie end to end along the depth, each padded to even. */
struct block {
    struct matmuls *matmuls;
    struct scratch *scratch;
    const struct term *terms;
    int term_count;
    struct operand c;
    enum matmul_mode mode;
    struct span rows, columns, depth;
    int whole_depth;
};

static int term_depth(const struct term *term)
{
    return round_up(term->a.columns, 2);
}

/* The part of a term in the block's depth, and in `*at` where it goes there. */
static struct term term_slice(const struct block *block, int number, int *at)
{
    int start = -block->depth.first;
    for (int t = 0; t < number; t++)
        start += term_depth(&block->terms[t]);
    struct term term = block->terms[number];
    int skipped = start < 0 ? smaller(-start, term.a.columns) : 0;
    int count = smaller(term.a.columns - skipped, block->depth.count - start - skipped);
    *at = start + skipped;
    return (struct term){operand_columns(term.a, skipped, count),
                         operand_rows(term.b, skipped, count)};
}

static void copy_rows(struct operand from, struct operand to)
{
    for (int row = 0; row < from.rows; row++) {
        const uint16_t *source = operand_at(from, row, 0);
        uint16_t *target = operand_at(to, row, 0);
        if (from.column_step == 1)
            memcpy(target, source, from.columns * sizeof *target);
        else
            for (int i = 0; i < from.columns; i++)
                target[i] = source[(size_t)i * from.column_step];
        if (from.columns % 2)
            target[from.columns] = 0;
    }
}

static void fill_left(const struct block *block, int first_row, int rows, struct operand left)
{
    int used = smaller(left.columns, block->whole_depth - block->depth.first);
    for (int t = 0, at; t < block->term_count; t++) {
        struct operand a = term_slice(block, t, &at).a;
        if (a.columns > 0)
            copy_rows(operand_rows(a, first_row, rows), operand_columns(left, at, a.columns));
    }
    for (int row = 0; used < left.columns && row < rows; row++)
        memset(operand_at(left, row, used), 0, (left.columns - used) * sizeof(uint16_t));
    memset(operand_at(left, rows, 0), 0, (left.rows - rows) * left.columns * sizeof(uint16_t));
}

static void fill_right(const struct block *block, int first_column, struct operand right)
{
    static const uint16_t zeros[MAX_PACKED_COLUMNS];
    int used = smaller(right.rows, block->whole_depth - block->depth.first);
    for (int t = 0, at; t < block->term_count; t++) {
        struct operand b = term_slice(block, t, &at).b;
        if (b.rows > 0)
            pack(operand_columns(b, first_column, right.columns), right, at);
    }
    pack((struct operand){zeros, ELEMENT_BF16, right.rows - used, right.columns, 0, 1}, right,
         used);
}

ELEMENT void store(enum element_type type, struct operand sums, struct operand c, bool add)
{
    for (int row = 0; row < c.rows; row++) {
        const float *from = operand_at(sums, row, 0);
        void *to = operand_at(c, row, 0);
        if (add)
#pragma omp simd
            for (int i = 0; i < c.columns; i++)
                computed_set(to, type, i, element_get(to, type, i) + from[i]);
        else
#pragma omp simd
            for (int i = 0; i < c.columns; i++)
                computed_set(to, type, i, from[i]);
    }
}

VECTORISED static void store_tile(struct operand sums, struct operand c, enum matmul_mode mode)
{
    BY_TYPE(store, c.type, sums, c, mode == MATMUL_ADD);
}

/* Tiles have few heights, since oneDNN compiles a kernel for each. The usual ranks are among them.
 */
static int tile_rows(const struct block *block, int left)
{
    if (block->c.rows <= TILE_ROWS && left % 16 == 0)
        return left;
    int rows = TILE_ROWS;
    while (rows > round_up(left, ROW_UNIT))
        rows /= 2;
    return rows;
}

static void multiply_panel(const struct block *block, struct span panel)
{
    int depth = block->depth.count;
    bool is_first = block->depth.first == 0;
    bool is_last = block->depth.first + depth >= block->whole_depth;
    size_t before_panel = (size_t)panel.first * round_up(block->rows.count, TILE_ROWS);
    struct operand right = packed(block->scratch->right, depth, panel.count);
    fill_right(block, block->columns.first + panel.first, right);
    for (int row = 0, height; row < block->rows.count; row += height) {
        height = tile_rows(block, block->rows.count - row);
        int rows = smaller(height, block->rows.count - row), first_row = block->rows.first + row;
        /* What is not needed again reuses one place, which stays in the cache. */
        size_t left_at = panel.count < block->columns.count ? (size_t)row * depth : 0;
        size_t sums_at = is_first && is_last ? 0 : before_panel + (size_t)row * panel.count;
        struct operand left = dense(block->scratch->left + left_at, ELEMENT_BF16, height, depth);
        struct operand sums =
            dense(block->scratch->sums + sums_at, ELEMENT_F32, height, panel.count);
        if (panel.first == 0)
            fill_left(block, first_row, rows, left);
        matmul(block->matmuls, left, right, sums, is_first ? MATMUL_SET : MATMUL_ADD);
        if (is_last)
            store_tile(sums,
                       operand_columns(operand_rows(block->c, first_row, rows),
                                       block->columns.first + panel.first, panel.count),
                       block->mode);
    }
}

/* The size of equal pieces of at most `limit`, a multiple of the unit as the limit is. */
static int piece_size(int whole, int limit, int unit)
{
    int pieces = whole > limit ? (whole + limit - 1) / limit : 1;
    return round_up((whole + pieces - 1) / pieces, unit);
}

static void multiply_block(struct block *block)
{
    /* A sum over tokens has another depth each time: keep to a few. */
    bool over_tokens = block->terms[0].a.column_step != 1;
    int unit = over_tokens ? 64 : 16;
    int depth = piece_size(block->whole_depth, over_tokens ? MAX_TOKEN_DEPTH : MAX_DEPTH, unit);
    int strips = PACKED_ELEMENTS / (round_up(depth, STRIP_ROW_UNIT) * STRIP_COLUMNS);
    int room = smaller(strips * STRIP_COLUMNS, MAX_PACKED_COLUMNS);
    int width = piece_size(block->columns.count, room, STRIP_COLUMNS);
    for (int first = 0; first < block->whole_depth; first += depth) {
        block->depth =
            (struct span){first, smaller(depth, round_up(block->whole_depth - first, unit))};
        for (int column = 0; column < block->columns.count; column += width)
            multiply_panel(block,
                           (struct span){column, smaller(width, block->columns.count - column)});
    }
}

/* Rows and columns for each block, such that the threads finish soonest. Packing a column costs as
 * much as 32 rows of it do, and copying a row as much as 8 columns. */
static void cut(struct operand c, int threads, int *rows, int *columns)
{
    int64_t best = INT64_MAX;
    for (int across = 1; across <= threads; across++) {
        int down = threads / across;
        int height = round_up((c.rows + down - 1) / down, ROW_UNIT);
        int width = round_up((c.columns + across - 1) / across, 32);
        int64_t cost = (int64_t)(height + 32) * (width + 8);
        if (cost < best) {
            best = cost;
            *rows = height;
            *columns = width;
        }
    }
}

static void sum_by_tiles(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                         enum matmul_mode mode)
{
    int depth = term_depth(terms), rows = c.rows, columns = c.columns;
    for (int t = 1; t < count; t++)
        depth += term_depth(&terms[t]);
    cut(c, cpu->threads, &rows, &columns);
    rows = piece_size(rows, BLOCK_ROWS, ROW_UNIT);
    columns = piece_size(columns, BLOCK_COLUMNS, columns > BLOCK_COLUMNS ? 64 : 32);
#pragma omp parallel
    {
        omp_set_num_threads(1);
        struct block block = {.matmuls = cpu->matmuls,
                              .scratch = (struct scratch *)cpu->tiles + omp_get_thread_num(),
                              .terms = terms,
                              .term_count = count,
                              .c = c,
                              .mode = mode,
                              .whole_depth = depth};
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int row = 0; row < c.rows; row += rows) {
            for (int column = 0; column < c.columns; column += columns) {
                block.rows = (struct span){row, smaller(rows, c.rows - row)};
                block.columns = (struct span){column, smaller(columns, c.columns - column)};
                multiply_block(&block);
            }
        }
    }
}

static void sum_columns(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                        struct span span, enum matmul_mode mode)
{
    for (int t = 0; t < count; t++)
        matmul(cpu->matmuls, terms[t].a, operand_columns(terms[t].b, span.first, span.count),
               operand_columns(c, span.first, span.count), t ? MATMUL_ADD : mode);
}

/* A wide result is made a panel at a time, since oneDNN may hold all of it in f32. */
static void sum_by_panels(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                          enum matmul_mode mode)
{
    int width = PANEL_COLUMNS * cpu->threads;
    for (int first = 0; first < c.columns; first += width)
        sum_columns(cpu, terms, count, c, (struct span){first, smaller(width, c.columns - first)},
                    mode);
}

/* As fast as the weights can be read, which oneDNN does with one thread alone. */
static void sum_one_row(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                        enum matmul_mode mode)
{
    int width = round_up((c.columns + cpu->threads - 1) / cpu->threads, STRIP_COLUMN_UNIT);
#pragma omp parallel for if (c.columns > STRIP_COLUMNS)
    for (int first = 0; first < c.columns; first += width) {
        omp_set_num_threads(1);
        sum_columns(cpu, terms, count, c, (struct span){first, smaller(width, c.columns - first)},
                    mode);
    }
}

void product_sum(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                 enum matmul_mode mode)
{
    if (c.rows == 1)
        sum_one_row(cpu, terms, count, c, mode);
    else
        (cpu->packs ? sum_by_tiles : sum_by_panels)(cpu, terms, count, c, mode);
}

size_t product_hidden_bytes(const struct cpu *cpu, int rows, int columns)
{
    size_t panel = (size_t)rows * smaller(columns, PANEL_COLUMNS * cpu->threads) * sizeof(float);
    /* It keeps code and packed operands for each thread. */
    return (cpu->packs ? 0 : panel) + ((size_t)cpu->threads << 23);
}

size_t product_tile_bytes(const struct cpu *cpu)
{
    return cpu->packs ? cpu->threads * sizeof(struct scratch) : 0;
}
