/* A product is made in passes, one for each slice of the depth. First the threads together copy the
 * slice of the activations into one left operand, adding the adapter's `low` while each tile is at
 * hand. Then each packs a panel of the weights at a time, which stays in its second-level cache,
 * and runs the left operand past it. Packed weights are never shared: that is slow between dies. */
#include "trainer/cpu/tiles.h"

#include <omp.h>

#include "trainer/cpu/pack.h"
#include "trainer/cpu/quick.h"

enum { PANEL_ELEMENTS = 328 << 10, MAX_PANEL_COLUMNS = 512, COLUMN_UNIT = 32 };
enum { MAX_DEPTH = 2560, MAX_FOUND_RANK = STRIP_COLUMNS };
enum { MAX_FOUND_DEPTH = MAX_DEPTH + MAX_FOUND_RANK + STRIP_ROW_UNIT };
/* The kernel takes six rows at once. */
enum { ROW_UNIT = 6, TILE_UNIT = 24, FILLED_ROWS = 48, TILE_ROWS = 192 };
/* The most that a pass takes; the columns only where sums wait in f32 for the next. */
enum { BLOCK_ROWS = 1152, BLOCK_THREADS = 2, WAITING_COLUMNS = 1024 };
enum { RUN_ROWS = 128, RUN_COLUMNS = 1024, RUN_RANK = 96 }; /* of a sum over rows */

struct span {
    int first, count;
};

struct pass {
    struct cpu *cpu;
    struct term terms[LINEAR_MAX_PARTS]; /* or slices of them, end to end along the depth */
    int count, depth;
    int deepest; /* no pass is deeper: sums wait by panels, which must be the same in each */
    struct operand c;
    enum matmul_mode mode;
    bool is_first, is_last;
    int down, across; /* a thread takes one piece of the rows and of the columns */
};

struct scratch {
    union {
        uint16_t panel[PANEL_ELEMENTS];
        struct {
            uint16_t in[MAX_FOUND_DEPTH * MAX_FOUND_RANK], tile[FILLED_ROWS * MAX_FOUND_DEPTH];
        };
    };
    uint16_t low[2][RUN_RANK * RUN_ROWS];
    union {
        float sums[TILE_ROWS * MAX_PANEL_COLUMNS], run_sums[RUN_RANK * RUN_COLUMNS];
    };
};

void tiles_lay_out(struct tiles *tiles, struct block *block, int threads,
                   const struct workload *workload)
{
    int most = BLOCK_ROWS * larger(threads / BLOCK_THREADS, 1);
    tiles->rows = round_up(smaller(larger(workload->rows, 1), most), ROW_UNIT);
    size_t deepest = MAX_DEPTH + workload->low_rank + 4; /* with padding and a bias */
    tiles->own = block_array(block, threads, sizeof(struct scratch));
    tiles->left = block_array(block, tiles->rows * deepest, sizeof(uint16_t));
    tiles->waiting = block_array(block, (size_t)tiles->rows * WAITING_COLUMNS, sizeof(float));
}

static struct scratch *own_scratch(const struct cpu *cpu)
{
    return (struct scratch *)cpu->tiles.own + omp_get_thread_num();
}

/* The size of equal pieces of at most `limit`, a multiple of the unit as the limit is. */
static int piece_size(int whole, int limit, int unit)
{
    return round_up(pieces_of(whole, pieces_of(whole, limit)), unit);
}

/* One of some nearly equal pieces, which start at multiples of the unit. It may be empty. */
static struct span piece(int whole, int unit, int number, int pieces)
{
    int64_t units = pieces_of(whole, unit);
    int first = smaller((int)(units * number / pieces) * unit, whole);
    return (struct span){first,
                         smaller((int)(units * (number + 1) / pieces) * unit, whole) - first};
}

/* Along the depth lie `a`, then `low`, then a one for the bias, each padded to even. */
static int low_at(const struct term *term)
{
    return round_up(term->a.columns, 2);
}

static int bias_at(const struct term *term)
{
    return low_at(term) + round_up(term->low.columns, 2);
}

static int depth_of(const struct term *term)
{
    return bias_at(term) + 2 * term->bias.rows;
}

static void pack_padded(struct operand from, struct operand to)
{
    static const uint16_t zeros[RUN_COLUMNS];
    int used = round_up(from.rows, 2);
    pack(from, to, 0);
    pack((struct operand){zeros, ELEMENT_BF16, to.rows - used, to.columns, 0, 1}, to, used);
}

static void copy_rows(struct operand from, struct operand to)
{
    for (int row = 0; row < from.rows; row++)
        memcpy(operand_at(to, row, 0), operand_at(from, row, 0), from.columns * sizeof(uint16_t));
}

static void clear_rows(struct operand of)
{
    for (int row = 0; row < of.rows; row++)
        memset(operand_at(of, row, 0), 0, of.columns * sizeof(uint16_t));
}

ELEMENT void store_all(enum element_type type, struct operand sums, float factor, struct operand c,
                       bool add)
{
    for (int row = 0; row < c.rows; row++) {
        const float *from = operand_at(sums, row, 0);
        void *to = operand_at(c, row, 0);
        if (add)
#pragma omp simd
            for (int i = 0; i < c.columns; i++)
                computed_set(to, type, i, element_get(to, type, i) + from[i] * factor);
        else
#pragma omp simd
            for (int i = 0; i < c.columns; i++)
                computed_set(to, type, i, from[i] * factor);
    }
}

VECTORISED static void store(struct operand sums, float factor, struct operand c,
                             enum matmul_mode mode)
{
    BY_TYPE(store_all, c.type, sums, factor, c, mode == MATMUL_ADD);
}

/* Tiles have few heights, since oneDNN compiles a kernel for each. */
static struct span tile_at(struct span rows, int first, int most)
{
    int left = rows.first + rows.count - first;
    int height = smaller(round_up(left, ROW_UNIT) / TILE_UNIT * TILE_UNIT, most);
    return (struct span){first, height ? smaller(height, left) : left};
}

/* A tile of the left operand, with its rows padded. */
static struct operand left_of(const struct pass *pass, struct span tile)
{
    return operand_rows(dense(pass->cpu->tiles.left, ELEMENT_BF16, 0, pass->depth), tile.first,
                        round_up(tile.count, ROW_UNIT));
}

static void copy_padded(struct operand from, struct operand to)
{
    copy_rows(from, to);
    if (to.columns > from.columns)
        clear_rows(operand_columns(to, from.columns, to.columns - from.columns));
    clear_rows(operand_rows(to, from.rows, to.rows - from.rows));
}

/* Fills the term's columns of a tile. `in` is packed, as deep as they are. */
static void fill_tile(struct cpu *cpu, const struct term *term, struct operand in, struct span tile,
                      struct operand left)
{
    copy_padded(operand_rows(term->a, tile.first, tile.count), left);
    for (int row = 0; term->bias.data && row < tile.count; row++)
        element_set(operand_at(left, row, bias_at(term)), ELEMENT_BF16, 0, 1);
    if (!term->low.data)
        return;
    struct operand low = operand_rows(term->low, tile.first, tile.count);
    if (term->in.data) {
        struct scratch *own = own_scratch(cpu);
        struct operand sums = dense(own->sums, ELEMENT_F32, left.rows, in.columns), alone = left;
        if (left.row_step != left.columns) { /* oneDNN is slow on a view of some columns */
            alone = dense(own->tile, ELEMENT_BF16, left.rows, left.columns);
            copy_rows(left, alone);
        }
        matmul(cpu->matmuls, alone, in, sums, MATMUL_SET);
        store(sums, term->scale, low, MATMUL_SET);
    }
    copy_rows(low, operand_columns(left, low_at(term), low.columns));
}

static void fill_left(const struct pass *pass, struct span rows)
{
    for (int t = 0, at = 0; t < pass->count; at += depth_of(&pass->terms[t++])) {
        const struct term *term = &pass->terms[t];
        struct operand in = packed(own_scratch(pass->cpu)->in, depth_of(term), term->in.columns);
        if (term->in.data)
            pack_padded(term->in, in);
        for (int first = rows.first; first < rows.first + rows.count;) {
            struct span tile = tile_at(rows, first, FILLED_ROWS);
            fill_tile(pass->cpu, term, in, tile, operand_columns(left_of(pass, tile), at, in.rows));
            first += tile.count;
        }
    }
}

static struct operand fill_panel(const struct pass *pass, int first, int count)
{
    struct operand panel = packed(own_scratch(pass->cpu)->panel, pass->depth, count);
    for (int t = 0, at = 0; t < pass->count; at += depth_of(&pass->terms[t++])) {
        const struct term *term = &pass->terms[t];
        pack(operand_columns(term->b, first, count), panel, at);
        if (term->low.data)
            pack(operand_columns(term->out, first, count), panel, at + low_at(term));
        if (term->bias.data)
            pack(operand_columns(term->bias, first, count), panel, at + bias_at(term));
    }
    return panel;
}

static void multiply_panel(const struct pass *pass, struct span rows, int first, int count)
{
    struct scratch *own = own_scratch(pass->cpu);
    struct operand panel = fill_panel(pass, first, count);
    struct operand c = operand_columns(pass->c, first, count);
    for (int row = rows.first; row < rows.first + rows.count;) {
        struct span tile = tile_at(rows, row, TILE_ROWS);
        row += tile.count;
        struct operand left = left_of(pass, tile);
        size_t at = (size_t)first * round_up(c.rows, ROW_UNIT) + (size_t)tile.first * count;
        float *room = pass->is_first && pass->is_last ? own->sums : pass->cpu->tiles.waiting + at;
        struct operand sums = dense(room, ELEMENT_F32, left.rows, count);
        matmul(pass->cpu->matmuls, left, panel, sums, pass->is_first ? MATMUL_SET : MATMUL_ADD);
        if (pass->is_last)
            store(sums, 1, operand_rows(c, tile.first, tile.count), pass->mode);
    }
}

static void multiply_piece(const struct pass *pass, int down, int across)
{
    struct span rows = piece(pass->c.rows, ROW_UNIT, down, pass->down);
    struct span columns = piece(pass->c.columns, COLUMN_UNIT, across, pass->across);
    if (rows.count == 0 || columns.count == 0)
        return;
    int room = smaller(PANEL_ELEMENTS / (pass->deepest + STRIP_ROW_UNIT), MAX_PANEL_COLUMNS);
    int width = piece_size(columns.count, room / STRIP_COLUMNS * STRIP_COLUMNS, STRIP_COLUMNS);
    for (int done = 0; done < columns.count; done += width)
        multiply_panel(pass, rows, columns.first + done, smaller(width, columns.count - done));
}

static void run_pass(const struct pass *pass)
{
    int threads = pass->cpu->threads;
#pragma omp parallel
    {
        omp_set_num_threads(1);
#pragma omp for schedule(static) nowait
        for (int number = 0; number < threads; number++)
            fill_left(pass, piece(pass->c.rows, ROW_UNIT, number, threads));
        if (pass->across > 1) {
#pragma omp barrier
        }
#pragma omp for schedule(static) nowait
        for (int number = 0; number < pass->down * pass->across; number++)
            multiply_piece(pass, number / pass->across, number % pass->across);
    }
}

/* Such that the threads finish soonest. Packing a column costs as much as 32 rows of it do, and
 * a row that another thread has copied, perhaps on another die, as much as 64 columns. */
static void cut(struct pass *pass)
{
    int64_t best = INT64_MAX;
    pass->down = pass->across = 1;
    for (int across = 1; across <= pass->cpu->threads; across++) {
        int down = pass->cpu->threads / across;
        int height = round_up(pieces_of(pass->c.rows, down), ROW_UNIT);
        int width = round_up(pieces_of(pass->c.columns, across), COLUMN_UNIT);
        int64_t cost = (int64_t)(height + 32) * (width + 64);
        if (cost < best) {
            best = cost;
            pass->down = down;
            pass->across = across;
        }
    }
}

bool tiles_find_low(const struct term *term)
{
    return term->a.columns <= MAX_DEPTH && term->low.columns <= MAX_FOUND_RANK;
}

static int slice_depth(const struct term *term)
{
    return piece_size(term->a.columns, MAX_DEPTH, STRIP_ROW_UNIT);
}

/* The part of a term that starts at a depth. Its first part has the adapter and the bias. */
static struct term slice(const struct term *term, int first)
{
    int count = smaller(slice_depth(term), term->a.columns - first);
    struct term part = first ? (struct term){0} : *term;
    part.a = operand_columns(term->a, first, count);
    part.b = operand_rows(term->b, first, count);
    return part;
}

static struct term within(struct term term, struct span rows, struct span columns)
{
    term.a = operand_rows(term.a, rows.first, rows.count);
    term.b = operand_columns(term.b, columns.first, columns.count);
    if (term.low.data) {
        term.low = operand_rows(term.low, rows.first, rows.count);
        term.out = operand_columns(term.out, columns.first, columns.count);
    }
    if (term.bias.data)
        term.bias = operand_columns(term.bias, columns.first, columns.count);
    if (columns.first) /* `low` has been found by now */
        term.in.data = NULL;
    return term;
}

/* A pass takes as many slices as fit. */
static void sum_block(struct pass *pass, const struct term *terms, int count, struct span rows,
                      struct span columns)
{
    cut(pass);
    for (const struct term *term = terms; term < terms + count; term++) {
        for (int first = 0; first < term->a.columns; first += slice_depth(term)) {
            struct term part = within(slice(term, first), rows, columns);
            if (pass->count && pass->depth + depth_of(&part) > pass->deepest) {
                run_pass(pass);
                pass->is_first = false;
                pass->count = pass->depth = 0;
            }
            pass->terms[pass->count++] = part;
            pass->depth += depth_of(&part);
        }
    }
    pass->is_last = true;
    run_pass(pass);
}

void tiles_sum(struct cpu *cpu, const struct term *terms, int count, struct operand c,
               enum matmul_mode mode)
{
    int depth = 0, deepest = MAX_DEPTH;
    for (int t = 0; t < count; t++) {
        struct term part = slice(&terms[t], 0);
        depth += depth_of(&terms[t]);
        deepest = larger(deepest, depth_of(&part));
    }
    int width = depth > deepest ? piece_size(c.columns, WAITING_COLUMNS, STRIP_COLUMNS) : c.columns;
    int height = piece_size(c.rows, cpu->tiles.rows, ROW_UNIT);
    for (int row = 0; row < c.rows; row += height) {
        for (int column = 0; column < c.columns; column += width) {
            struct span rows = {row, smaller(height, c.rows - row)};
            struct span columns = {column, smaller(width, c.columns - column)};
            struct pass pass = {
                .cpu = cpu, .mode = mode, .is_first = true, .deepest = smaller(depth, deepest)};
            pass.c = operand_columns(operand_rows(c, row, rows.count), column, columns.count);
            sum_block(&pass, terms, count, rows, columns);
        }
    }
}

/* The last run is padded with zeros, since oneDNN compiles a kernel for each depth. */
static void sum_runs(struct cpu *cpu, struct operand low, struct operand wide, struct operand sums)
{
    struct scratch *own = own_scratch(cpu);
    for (int first = 0; first < low.rows; first += RUN_ROWS) {
        int count = smaller(RUN_ROWS, low.rows - first), depth = round_up(count, RUN_ROWS / 2);
        struct operand padded = dense(own->low[0], ELEMENT_BF16, depth, low.columns);
        copy_padded(operand_rows(low, first, count), padded);
        transpose(padded, own->low[1]);
        struct operand right = packed(own->panel, depth, wide.columns);
        pack_padded(operand_rows(wide, first, count), right);
        matmul(cpu->matmuls, dense(own->low[1], ELEMENT_BF16, low.columns, depth), right, sums,
               first ? MATMUL_ADD : MATMUL_SET);
    }
}

void tiles_over_rows(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                     enum matmul_mode mode)
{
    int groups = round_up(pieces_of(c.columns, RUN_COLUMNS), cpu->threads);
#pragma omp parallel for collapse(2)
    for (int row = 0; row < c.rows; row += RUN_RANK) {
        for (int group = 0; group < groups; group++) {
            struct span columns = piece(c.columns, STRIP_ROW_UNIT, group, groups);
            int rows = smaller(RUN_RANK, c.rows - row);
            struct operand sums =
                dense(own_scratch(cpu)->run_sums, ELEMENT_F32, rows, columns.count);
            if (columns.count == 0)
                continue;
            omp_set_num_threads(1);
            sum_runs(cpu, operand_columns(low, row, rows),
                     operand_columns(wide, columns.first, columns.count), sums);
            store(sums, 1,
                  operand_columns(operand_rows(c, row, rows), columns.first, columns.count), mode);
        }
    }
}
