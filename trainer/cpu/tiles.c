/* A product is made in passes, one for each slice of the depth. Each thread has a piece of the
 * result. It packs a panel of the weights at a time, which stays in its second-level cache, and
 * runs its rows past it, a tile at a time. Cores seldom keep the same pace, so one that is done
 * takes tiles from its neighbours. Packed weights are never shared: that is slow between dies. */
#include "trainer/cpu/tiles.h"

#include <omp.h>
#include <stdatomic.h>

#include "trainer/cpu/dot.h"
#include "trainer/cpu/pack.h"

enum { PANEL_ELEMENTS = 192 << 10, COLUMN_UNIT = 32 };
enum { TILE_ROWS = 4 * DOT_ROW_UNIT, NEIGHBOURS = 3 };
/* A helper must pack the panel too, which takes as long as two tiles. */
enum { TILES_WORTH_HELP = 3 };
/* A panel's last tiles fetch the next one's weights. Any sooner, they would not stay cached. */
enum { FETCHING_TILES = 14 };
/* A pass has room for adapters beside its slice. */
enum { MAX_SLICE = 2560, MAX_DEPTH = MAX_SLICE + 256 };
_Static_assert(MAX_DEPTH *STRIP_COLUMNS <= PANEL_ELEMENTS, "a panel holds at least one strip");
/* The most that a pass takes; the columns only where sums wait in f32 for the next. */
enum { BLOCK_ROWS = 1152, BLOCK_THREADS = 2, WAITING_COLUMNS = 1024 };
enum { RUN_ROWS = 128, RUN_COLUMNS = 1024, RUN_RANK = 96 }; /* of a sum over rows */

struct span {
    int first, count;
};

struct pass {
    struct cpu *cpu;
    struct factors slices[MAX_PRODUCTS]; /* end to end along the depth, each padded to even */
    int count, depth;
    float scale;
    struct operand c;
    enum matmul_mode mode;
    bool is_first, is_last;
    int down, across; /* a thread takes one piece of the rows and of the columns */
};

struct scratch {
    atomic_int taken; /* tiles of the piece that has this thread's number */
    _Alignas(LINE_BYTES) uint16_t panel[PANEL_ELEMENTS];
    uint16_t low[RUN_RANK * RUN_ROWS];
};

void tiles_lay_out(struct tiles *tiles, struct block *block, int threads,
                   const struct workload *workload)
{
    int most = BLOCK_ROWS * larger(threads / BLOCK_THREADS, 1);
    tiles->rows = round_up(smaller(larger(workload->rows, 1), most), DOT_ROW_UNIT);
    tiles->own = block_array(block, threads, sizeof(struct scratch));
    tiles->waiting = block_array(block, (size_t)tiles->rows * WAITING_COLUMNS, sizeof(float));
}

static struct scratch *scratch_of(const struct cpu *cpu, int thread)
{
    return (struct scratch *)cpu->tiles.own + thread;
}

static struct scratch *own_scratch(const struct cpu *cpu)
{
    return scratch_of(cpu, omp_get_thread_num());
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

static struct operand within(struct operand of, struct span rows, struct span columns)
{
    return operand_columns(operand_rows(of, rows.first, rows.count), columns.first, columns.count);
}

static struct operand fill_panel(const struct pass *pass, struct span columns)
{
    struct operand panel = packed(own_scratch(pass->cpu)->panel, pass->depth, columns.count);
    for (int s = 0, at = 0; s < pass->count; at += round_up(pass->slices[s++].b.rows, 2))
        pack(operand_columns(pass->slices[s].b, columns.first, columns.count), panel, at);
    return panel;
}

static void multiply_tile(const struct pass *pass, struct span rows, struct span columns,
                          struct operand panel, struct fetch *fetch)
{
    struct operand left[MAX_PRODUCTS];
    for (int s = 0; s < pass->count; s++)
        left[s] = operand_rows(pass->slices[s].a, rows.first, rows.count);
    struct dot dot = {.left = left, .pieces = pass->count, .right = panel, .fetch = fetch};
    struct operand waiting = dense(pass->cpu->tiles.waiting, ELEMENT_F32, 0, pass->c.columns);
    if (!pass->is_first)
        dot.earlier = within(waiting, rows, columns);
    dot.c = within(pass->is_last ? pass->c : waiting, rows, columns);
    dot.factor = pass->is_last ? pass->scale : 1;
    dot.mode = pass->is_last ? pass->mode : MATMUL_SET;
    dot_run(&dot);
}

/* One of the parts of `size`. Past the last, its count is 0 or less. */
static struct span part_of(struct span whole, int size, int number)
{
    return (struct span){whole.first + number * size, smaller(size, whole.count - number * size)};
}

/* `room` is for as many operands as the pass has slices. */
static struct fetch fetch_of(const struct pass *pass, struct span columns, struct operand *room)
{
    if (columns.count <= 0)
        return (struct fetch){0};
    for (int s = 0; s < pass->count; s++)
        room[s] = operand_columns(pass->slices[s].b, columns.first, columns.count);
    return (struct fetch){.waiting = room, .count = pass->count};
}

static int panel_columns(const struct pass *pass)
{
    int strip = larger(round_up(pass->depth, STRIP_ROW_UNIT), STRIP_ROW_UNIT) * STRIP_COLUMNS;
    return PANEL_ELEMENTS / strip * STRIP_COLUMNS;
}

/* Works on a piece until its tiles are gone, if it still has at least `least`. */
static void take_tiles(const struct pass *pass, int number, int least)
{
    struct span rows = piece(pass->c.rows, DOT_ROW_UNIT, number / pass->across, pass->down);
    struct span columns = piece(pass->c.columns, COLUMN_UNIT, number % pass->across, pass->across);
    int width = panel_columns(pass), down = pieces_of(rows.count, TILE_ROWS);
    int tiles = down * pieces_of(columns.count, width);
    atomic_int *taken = &scratch_of(pass->cpu, number)->taken;
    if (tiles - *taken < least)
        return;
    struct operand panel = {0}, coming[MAX_PRODUCTS];
    struct fetch fetch = {0};
    for (int tile, held = -1; (tile = (*taken)++) < tiles; held = tile / down) {
        struct span these = part_of(columns, width, tile / down);
        if (tile / down != held) {
            panel = fill_panel(pass, these);
            fetch = fetch_of(pass, part_of(columns, width, tile / down + 1), coming);
        }
        multiply_tile(pass, part_of(rows, TILE_ROWS, tile % down), these, panel,
                      down - tile % down <= FETCHING_TILES ? &fetch : NULL);
    }
}

static void run_pass(const struct pass *pass)
{
    int pieces = pass->down * pass->across;
    for (int number = 0; number < pieces; number++)
        atomic_init(&scratch_of(pass->cpu, number)->taken, 0);
#pragma omp parallel for schedule(static)
    for (int number = 0; number < pieces; number++) {
        take_tiles(pass, number, 1);
        for (int next = 1; next <= smaller(NEIGHBOURS, pieces - 1); next++)
            take_tiles(pass, (number + next) % pieces, TILES_WORTH_HELP);
    }
}

/* Such that the threads finish soonest. By trial, packing a column costs as much as 128 rows of it
 * do, and a row that another thread has written as much as 64 columns. */
static void cut(struct pass *pass)
{
    int64_t best = INT64_MAX;
    pass->down = pass->across = 1;
    for (int across = 1; across <= pass->cpu->threads; across++) {
        int down = pass->cpu->threads / across;
        int height = round_up(pieces_of(pass->c.rows, down), DOT_ROW_UNIT);
        int width = round_up(pieces_of(pass->c.columns, across), COLUMN_UNIT);
        int64_t cost = (int64_t)(height + 128) * (width + 64);
        if (cost < best) {
            best = cost;
            pass->down = down;
            pass->across = across;
        }
    }
}

/* A pass takes as many slices as fit. */
static void sum_block(struct pass *pass, const struct factors *products, int count,
                      struct span rows, struct span columns)
{
    cut(pass);
    for (const struct factors *of = products; of < products + count; of++) {
        int whole = of->a.columns;
        int most = whole > MAX_DEPTH ? piece_size(whole, MAX_SLICE, STRIP_ROW_UNIT) : whole;
        for (int first = 0; first < whole; first += most) {
            struct span slice = {first, smaller(most, whole - first)};
            if (pass->count == MAX_PRODUCTS || pass->depth + slice.count > MAX_DEPTH) {
                run_pass(pass);
                pass->is_first = false;
                pass->count = pass->depth = 0;
            }
            pass->slices[pass->count++] =
                (struct factors){within(of->a, rows, slice), within(of->b, slice, columns)};
            pass->depth += round_up(slice.count, 2);
        }
    }
    pass->is_last = true;
    run_pass(pass);
}

void tiles_sum(struct cpu *cpu, const struct factors *products, int count, float scale,
               struct operand c, enum matmul_mode mode)
{
    int depth = 0;
    for (int p = 0; p < count; p++)
        depth += round_up(products[p].a.columns, 2);
    int width =
        depth > MAX_DEPTH ? piece_size(c.columns, WAITING_COLUMNS, STRIP_COLUMNS) : c.columns;
    int height = piece_size(c.rows, cpu->tiles.rows, DOT_ROW_UNIT);
    for (int row = 0; row < c.rows; row += height) {
        for (int column = 0; column < c.columns; column += width) {
            struct span rows = {row, smaller(height, c.rows - row)};
            struct span columns = {column, smaller(width, c.columns - column)};
            struct pass pass = {.cpu = cpu, .scale = scale, .mode = mode, .is_first = true};
            pass.c = within(c, rows, columns);
            sum_block(&pass, products, count, rows, columns);
        }
    }
}

static void sum_runs(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                     enum matmul_mode mode)
{
    struct scratch *own = own_scratch(cpu);
    for (int first = 0; first < low.rows; first += RUN_ROWS) {
        int count = smaller(RUN_ROWS, low.rows - first);
        struct operand right = packed(own->panel, count, wide.columns);
        pack(operand_rows(wide, first, count), right, 0);
        struct operand left = dense(own->low, ELEMENT_BF16, low.columns, count);
        transpose(operand_rows(low, first, count), own->low);
        dot_plain(left, right, c, first ? MATMUL_ADD : mode);
    }
}

void tiles_over_rows(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                     enum matmul_mode mode)
{
    int groups = round_up(pieces_of(c.columns, RUN_COLUMNS), cpu->threads);
#pragma omp parallel for collapse(2)
    for (int row = 0; row < c.rows; row += RUN_RANK) {
        for (int group = 0; group < groups; group++) {
            struct span rows = {row, smaller(RUN_RANK, c.rows - row)};
            struct span columns = piece(c.columns, COLUMN_UNIT, group, groups);
            if (columns.count)
                sum_runs(cpu, operand_columns(low, row, rows.count),
                         operand_columns(wide, columns.first, columns.count),
                         within(c, rows, columns), mode);
        }
    }
}
