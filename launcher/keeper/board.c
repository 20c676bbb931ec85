#include "launcher/keeper/board.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/json_text.h"

enum { HISTORY_LENGTH = 12, HISTORY_MS = 5000, LONG_WAIT_MS = 2000 };

enum measure { BUSY_PERCENT, STEP_SECONDS, CELSIUS, MEASURE_COUNT };

static const char *const HISTORY_NAMES[] = {"busy_percent_history", "step_seconds_history",
                                            "celsius_history"};

/* NAN is unknown. */
struct trace {
    struct rank_vitals start; /* of the current period; its texts are not kept */
    int64_t start_ms;
    double values[MEASURE_COUNT][HISTORY_LENGTH];
};

struct row {
    struct arena arena;
    struct vitals vitals;
    struct placement placement;
    struct trace *traces;
    int periods;
    int64_t heard_ms, period_ms;
};

struct board {
    const struct hosts *hosts;
    struct row *rows;
};

static double busy_percent(const struct trace *trace, const struct rank_vitals *now, int64_t now_ms)
{
    const struct rank_vitals *start = &trace->start;
    if (now->busy_us > start->busy_us && now_ms > trace->start_ms)
        return fmin(100, round((double)(now->busy_us - start->busy_us) / 10 /
                               (double)(now_ms - trace->start_ms)));
    if (now->busy_us || now->samples <= start->samples)
        return NAN;
    return round(100.0 * (double)(now->busy_samples - start->busy_samples) /
                 (double)(now->samples - start->samples));
}

static void close_period(struct row *row)
{
    int at = row->periods++ % HISTORY_LENGTH;
    for (int i = 0; i < row->vitals.rank_count; i++) {
        struct trace *trace = &row->traces[i];
        const struct rank_vitals *rank = &row->vitals.ranks[i];
        const struct gpu_vitals *gpu = vitals_gpu_of(&row->vitals, i);
        bool has_stepped = rank->beats > trace->start.beats;
        trace->values[BUSY_PERCENT][at] = busy_percent(trace, rank, row->heard_ms);
        trace->values[STEP_SECONDS][at] =
            has_stepped && rank->step_us ? (double)rank->step_us / 1e6 : NAN;
        trace->values[CELSIUS][at] = gpu && gpu->reading.celsius >= 0 ? gpu->reading.celsius : NAN;
        /* A step that is longer than a period is measured over all that it spans. */
        if (has_stepped || !rank->busy_us) {
            trace->start = *rank;
            trace->start_ms = row->heard_ms;
        }
    }
    row->period_ms = row->heard_ms;
}

void board_take(struct board *board, size_t host, const struct channel_message *message)
{
    struct row *row = &board->rows[host];
    row->heard_ms = clock_now_ms();
    if (!row->traces || message->placement.attempt != row->placement.attempt ||
        message->vitals.rank_count != row->vitals.rank_count) {
        free(row->traces);
        row->traces = xcalloc((size_t)message->vitals.rank_count + 1, sizeof *row->traces);
        for (int i = 0; i < message->vitals.rank_count; i++)
            row->traces[i] = (struct trace){message->vitals.ranks[i], row->heard_ms, {{0}}};
        row->periods = 0;
        row->period_ms = row->heard_ms;
    }
    arena_free(&row->arena);
    row->vitals = vitals_copy(&message->vitals, &row->arena);
    row->placement = message->placement;
    if (row->heard_ms - row->period_ms >= HISTORY_MS)
        close_period(row);
}

static const char *state_name(const struct row *row, const struct rank_vitals *rank)
{
    if (rank->state == RANK_EXITED)
        return "exited";
    if (clock_now_ms() - row->heard_ms >= SILENT_MS)
        return "unknown";
    if (rank->state == RANK_STOPPED)
        return "stopped";
    if (rank->state == RANK_IN_KERNEL && rank->state_ms >= LONG_WAIT_MS)
        return "stuck";
    return rank->is_waiting && rank->quiet_ms >= LONG_WAIT_MS ? "waiting" : "running";
}

static json_t *if_known(int64_t value)
{
    return value < 0 ? json_null() : json_integer(value);
}

static json_t *describe_gpu(const struct gpu_vitals *gpu)
{
    if (!gpu)
        return json_null();
    const struct gpu_reading *reading = &gpu->reading;
    return json_pack("{so so so so so so so so sb sb}", "index", if_known(gpu->index), "model",
                     json_text(gpu->model), "celsius", if_known(reading->celsius), "percent",
                     if_known(reading->percent), "clock_mhz", if_known(reading->clock_mhz),
                     "throttle", if_known(reading->throttle), "ecc_errors",
                     if_known(reading->ecc_errors), "used_mib", if_known(reading->used_mib), "lost",
                     reading->is_lost, "needs_reset", reading->needs_reset);
}

static json_t *describe_rank(const struct row *row, const char *host, int local_rank)
{
    const struct rank_vitals *rank = &row->vitals.ranks[local_rank];
    json_t *object = json_pack(
        "{si ss ss sf so so so so so}", "rank", row->placement.first_rank + local_rank, "host",
        host, "state", state_name(row, rank), "quiet_seconds", (double)rank->quiet_ms / 1000,
        "step", if_known(rank->beats ? rank->step : -1), "step_seconds",
        rank->step_us ? json_real((double)rank->step_us / 1e6) : json_null(), "collectives",
        if_known(rank->tells_waits ? rank->collectives : -1), "place",
        *rank->place ? json_text(rank->place) : json_null(), "gpu",
        describe_gpu(vitals_gpu_of(&row->vitals, local_rank)));
    for (int measure = 0; measure < MEASURE_COUNT; measure++) {
        json_t *history = json_array();
        for (int i = row->periods > HISTORY_LENGTH ? row->periods - HISTORY_LENGTH : 0;
             i < row->periods; i++) {
            double value = row->traces[local_rank].values[measure][i % HISTORY_LENGTH];
            json_array_append_new(history, isnan(value) ? json_null() : json_real(value));
        }
        json_object_set_new(object, HISTORY_NAMES[measure], history);
    }
    return object;
}

json_t *board_ranks(const struct board *board, int attempt)
{
    json_t *ranks = json_array();
    for (size_t host = 0; host < board->hosts->count; host++) {
        const struct row *row = &board->rows[host];
        for (int i = 0; i < row->vitals.rank_count && row->placement.attempt == attempt; i++)
            json_array_append_new(ranks, describe_rank(row, board->hosts->items[host].name, i));
    }
    return ranks;
}

struct board *board_create(const struct hosts *hosts)
{
    struct board *board = xcalloc(1, sizeof *board);
    *board = (struct board){hosts, xcalloc(hosts->count, sizeof *board->rows)};
    return board;
}

void board_destroy(struct board *board)
{
    for (size_t host = 0; host < board->hosts->count; host++) {
        arena_free(&board->rows[host].arena);
        free(board->rows[host].traces);
    }
    free(board->rows);
    free(board);
}
