#include "launcher/cli/status_table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/json_text.h"
#include "hostfiles/hostlist.h"

enum { HISTORY_COLUMNS = 12, HOST_COLUMNS = 14, LEVELS = 8 };

/* Rows share one scale, so that the odd one stands out. It is wide enough for noise not to. */
struct scale {
    const char *key;
    double low, high;
};

struct table {
    const json_t *ranks;
    struct table_style style;
    struct scale busy, heat, pace;
    bool has_steps;
    struct buffer *out;
};

/* The ranks from `first` up to `end`. A row shows the highest of their values. */
struct span {
    size_t first, end;
};

static const json_t *field(const struct table *table, size_t rank, const char *key)
{
    return json_object_get(json_array_get(table->ranks, rank), key);
}

static double number(const json_t *value)
{
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static double highest_at(const struct table *table, struct span span, const char *key, size_t age)
{
    double highest = NAN;
    for (size_t rank = span.first; rank < span.end; rank++) {
        const json_t *history = field(table, rank, key);
        highest =
            fmax(highest, number(json_array_get(history, json_array_size(history) - 1 - age)));
    }
    return highest;
}

static struct scale find_scale(const struct table *table, const char *key, double least_span)
{
    struct scale scale = {key, NAN, NAN};
    for (size_t rank = 0; rank < json_array_size(table->ranks); rank++)
        for (size_t age = 0; age < HISTORY_COLUMNS; age++) {
            double value = highest_at(table, (struct span){rank, rank + 1}, key, age);
            scale.low = fmin(scale.low, value);
            scale.high = fmax(scale.high, value);
        }
    scale.high = fmax(scale.high, scale.low + least_span);
    return scale;
}

static void add_history(const struct table *table, struct span span, const struct scale *scale)
{
    static const char *const bars[LEVELS] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    for (size_t age = HISTORY_COLUMNS; age-- > 0;) {
        double value = highest_at(table, span, scale->key, age);
        double part = fmin(fmax((value - scale->low) / (scale->high - scale->low), 0), 1);
        int level = (int)lround(part * (LEVELS - 1));
        if (isnan(value))
            buffer_add_text(table->out, " ");
        else if (table->style.has_unicode)
            buffer_add_text(table->out, bars[level]);
        else
            buffer_add(table->out, &"_.:-=+*#"[level], 1);
    }
}

static void add_number(const struct table *table, int width, double value, const char *unit)
{
    if (isnan(value))
        buffer_printf(table->out, " %*s", width, "-");
    else
        buffer_printf(table->out, " %*.0f%s", width - (int)strlen(unit), value, unit);
}

static const char *text_at(const struct table *table, size_t rank, const char *key)
{
    return json_text_at(json_array_get(table->ranks, rank), key);
}

static bool is_marked(const struct table *table, size_t rank)
{
    return json_array_size(field(table, rank, "warnings"));
}

static bool starts_node(const struct table *table, size_t rank)
{
    return !rank || strcmp(text_at(table, rank, "host"), text_at(table, rank - 1, "host")) != 0;
}

/* The end of a long name is what tells hosts apart, once the domain is gone. */
static void add_hosts(const struct table *table, struct span span)
{
    struct strv names = {0};
    for (size_t rank = span.first; rank < span.end; rank++) {
        const char *host = text_at(table, rank, "host");
        bool is_long_name = strlen(host) > HOST_COLUMNS && host[strspn(host, "0123456789.")];
        if (rank == span.first || starts_node(table, rank))
            strv_take(&names, xstrndup(host, is_long_name ? strcspn(host, ".") : strlen(host)));
    }
    char *hosts = hostlist_fold(&names);
    size_t length = strlen(hosts);
    if (length > HOST_COLUMNS)
        buffer_printf(table->out, " ~%s", hosts + length - (HOST_COLUMNS - 1));
    else
        buffer_printf(table->out, " %-*s", HOST_COLUMNS, hosts);
    free(hosts);
    strv_free(&names);
}

static int oddness(const char *state)
{
    static const char *const states[] = {"stopped", "stuck", "unknown", "exited", "waiting"};
    for (size_t i = 0; i < COUNT_OF(states); i++)
        if (strcmp(states[i], state) == 0)
            return (int)(COUNT_OF(states) - i);
    return 0;
}

static void end_line(struct buffer *out, const char *ending)
{
    while (out->length && out->data[out->length - 1] == ' ')
        buffer_truncate(out, out->length - 1);
    buffer_add_text(out, ending);
}

static void add_row(const struct table *table, struct span span)
{
    double step = NAN, celsius = NAN, busy = NAN;
    const char *state = text_at(table, span.first, "state");
    bool marked = false, is_one = span.end - span.first == 1;
    for (size_t rank = span.first; rank < span.end; rank++) {
        step = fmin(step, number(field(table, rank, table->has_steps ? "step" : "collectives")));
        celsius = fmax(celsius, number(json_object_get(field(table, rank, "gpu"), "celsius")));
        marked |= is_marked(table, rank);
        if (oddness(text_at(table, rank, "state")) > oddness(state))
            state = text_at(table, rank, "state");
    }
    for (size_t age = 0; age < HISTORY_COLUMNS && isnan(busy); age++)
        busy = highest_at(table, span, table->busy.key, age);
    char ranks[48];
    snprintf(ranks, sizeof ranks, is_one ? "%.0f" : "%.0f-%.0f",
             number(field(table, span.first, "rank")), number(field(table, span.end - 1, "rank")));
    bool is_coloured = marked && table->style.has_colour;
    buffer_printf(table->out, "%s%c%8s", is_coloured ? "\033[1;31m" : "", marked ? '!' : ' ',
                  ranks);
    add_hosts(table, span);
    add_number(table, 3,
               is_one ? number(json_object_get(field(table, span.first, "gpu"), "index")) : NAN,
               "");
    buffer_printf(table->out, " %-7s", state);
    add_number(table, 7, step, "");
    add_number(table, 4, busy, "%");
    buffer_add_text(table->out, " ");
    add_history(table, span, &table->busy);
    add_number(table, 4, celsius, "C");
    buffer_add_text(table->out, " ");
    add_history(table, span, &table->heat);
    end_line(table->out, is_coloured ? "\033[m\n" : "\n");
}

/* Counts the rows, and adds them if asked to. A row holds up to `nodes_a_row` nodes, or one rank
 * if that is 0. Where `parts_marked`, ranks with a warning are kept apart from the others. */
static int lay_out(const struct table *table, size_t nodes_a_row, bool parts_marked, bool adds)
{
    size_t count = json_array_size(table->ranks), first = 0, nodes = 1;
    int rows = 0;
    for (size_t rank = 1; rank <= count; rank++) {
        nodes += rank < count && starts_node(table, rank);
        if (rank < count && nodes <= nodes_a_row &&
            !(parts_marked && is_marked(table, rank) != is_marked(table, rank - 1)))
            continue;
        if (adds)
            add_row(table, (struct span){first, rank});
        rows++;
        first = rank;
        nodes = 1;
    }
    return rows;
}

static void add_pace(struct table *table)
{
    struct span all = {0, json_array_size(table->ranks)};
    double seconds = NAN;
    for (size_t rank = 0; rank < all.end; rank++)
        seconds = fmax(seconds, number(field(table, rank, "step_seconds")));
    if (isnan(seconds))
        return;
    table->pace = find_scale(table, "step_seconds_history", seconds / 2);
    buffer_printf(table->out, "step time: %.3g s ", seconds);
    add_history(table, all, &table->pace);
    end_line(table->out, "\n");
}

void status_table(const json_t *ranks, struct table_style style, struct buffer *out)
{
    struct table table = {.ranks = ranks, .style = style, .out = out};
    size_t count = json_array_size(ranks), nodes_a_row = 0;
    if (!count)
        return;
    for (size_t rank = 0; rank < count; rank++)
        table.has_steps |= json_is_number(field(&table, rank, "step"));
    table.busy = find_scale(&table, "busy_percent_history", 30);
    table.heat = find_scale(&table, "celsius_history", 30);
    add_pace(&table);
    buffer_printf(out, "%9s %-*s GPU %-7s %7s BUSY %-12s TEMP %s\n", "RANK", HOST_COLUMNS, "HOST",
                  "STATE", table.has_steps ? "STEP" : "CALLS", "last minute", "last minute");
    int limit = MAX(style.row_limit, 1);
    bool parts_marked = lay_out(&table, count, true, false) <= limit;
    while (lay_out(&table, nodes_a_row, parts_marked, false) > limit)
        nodes_a_row = nodes_a_row ? 2 * nodes_a_row : 1;
    lay_out(&table, nodes_a_row, parts_marked, true);
}
