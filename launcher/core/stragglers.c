#include "launcher/core/stragglers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    BLOCK_MS = 3000,
    IDLE_RANK_MS = 60000, /* after which a block ends without the few that make no progress */
    STEADY_MS = 30000,
    FEWEST_BLOCKS = 6, /* where steps are long */
    USUAL_WINDOW = 12,
    LONGEST_WINDOW = 48,
};

static const double SLOW = 1.16;      /* so that 20% is found through the noise */
static const double RECOVERED = 1.06; /* well below that, so that a warning does not flicker */
static const double CERTAINTY = 8;    /* standard errors */
static const double LEAST_LOSS = 0.1; /* of a step; less may be hidden behind a GPU's queue */
static const double LEAST_COST = 1e-9;

/* Logarithms of a ratio, for the last blocks. */
struct series {
    float values[LONGEST_WINDOW];
    int count;
};

struct runner {
    struct rank_vitals start; /* of the block; its texts are not kept */
    int64_t start_ms;
    struct series lag, model_lag;
    double share, work; /* of its time before the collective, and a second: smoothed */
    bool is_named;
};

struct entry {
    const char *model;
    double cost;
    int rank;
};

struct stragglers {
    const struct scene *scene;
    bool *said_model;
    struct runner *runners;
    struct entry *entries;
    int64_t block_ms;                /* when it began; 0 before the first */
    int64_t starts_ms[USUAL_WINDOW]; /* of the last blocks */
    int blocks;
    double variances[LONGEST_WINDOW + 1]; /* of all ranks, by window */
    int shortest_window;                  /* that lasted STEADY_MS */
    bool has_timings;                     /* from heartbeats, which are better than samples */
};

static void series_add(struct series *series, double ratio)
{
    series->values[series->count++ % LONGEST_WINDOW] = (float)log(ratio);
}

/* The mean ratio over the last `length` blocks, and the variance of its logarithm. */
static double series_mean(const struct series *series, int length, double *variance)
{
    double sum = 0, squares = 0;
    for (int i = series->count - length; i < series->count; i++) {
        double value = series->values[i % LONGEST_WINDOW];
        sum += value;
        squares += value * value;
    }
    *variance = fmax((squares - sum * sum / length) / (length - 1), LEAST_COST);
    return exp(sum / length);
}

static int next_window(int length)
{
    return length < USUAL_WINDOW ? length + 1 : 2 * length;
}

/* Among many ranks on uneven data, one is sure to have a run of bad luck that looks steady. */
static void pool_variances(struct stragglers *s)
{
    int count = s->scene->rank_count;
    for (int length = FEWEST_BLOCKS; length <= LONGEST_WINDOW; length = next_window(length)) {
        s->variances[length] = 0;
        for (const struct runner *r = s->runners; r < s->runners + count; r++) {
            double variance = 0;
            if (r->lag.count >= length)
                series_mean(&r->lag, length, &variance);
            s->variances[length] += variance / count;
        }
    }
}

/* Follows Student's t at a few chances in a million. */
static double certainty_needed(int length)
{
    double lacking = fmax(USUAL_WINDOW - length, 0);
    return CERTAINTY + lacking * lacking / 3;
}

/* The ratio if it is steadily high, else 0. Longer windows see through more noise. */
static double series_slowness(const struct stragglers *s, const struct series *series)
{
    for (int length = s->shortest_window; length <= LONGEST_WINDOW && length <= series->count;
         length = next_window(length)) {
        double variance, ratio = series_mean(series, length, &variance);
        double standard_error = sqrt(fmax(variance, s->variances[length]) / length);
        if (ratio < SLOW)
            break;
        if (log(ratio) >= certainty_needed(length) * standard_error)
            return ratio;
    }
    return 0;
}

static bool has_recovered(const struct series *series)
{
    double unused;
    return series->count >= USUAL_WINDOW && series_mean(series, USUAL_WINDOW, &unused) < RECOVERED;
}

static int64_t progress_of(const struct stragglers *s, const struct rank_vitals *vitals)
{
    return s->has_timings ? vitals->beats : vitals->collectives;
}

/* False if the rank did too little in this block to tell. */
static bool measure(struct stragglers *s, int rank, double *cost)
{
    struct runner *runner = &s->runners[rank];
    const struct scene_rank *seen = &s->scene->ranks[rank];
    const struct rank_vitals *now = &seen->vitals, *start = &runner->start;
    double seconds = (double)(seen->node->heard_ms - runner->start_ms) / 1000;
    double busy = (double)(now->busy_samples - start->busy_samples);
    double work = (double)(now->samples - start->samples);
    if (s->has_timings) {
        busy = (double)(now->busy_us - start->busy_us) / 1e6;
        work = (double)(now->work ? now->work - start->work : now->beats - start->beats);
    }
    if (seconds <= 0 || work <= 0 || busy < 0 || progress_of(s, now) <= progress_of(s, start))
        return false;
    *cost = s->has_timings ? fmax(busy / work, LEAST_COST) : fmax(busy, 1) / work;
    double weight =
        1.0 / (runner->lag.count < USUAL_WINDOW ? runner->lag.count + 1 : USUAL_WINDOW / 2.0);
    runner->share += weight * ((s->has_timings ? busy / seconds : *cost) - runner->share);
    runner->work += weight * ((s->has_timings ? work / seconds : 1) - runner->work);
    return true;
}

static int by_model_and_cost(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    int order = strcmp(a->model, b->model);
    return order ? order : (a->cost > b->cost) - (a->cost < b->cost);
}

static int model_length(const struct entry *first, const struct entry *end)
{
    int length = 1;
    while (first + length < end && strcmp(first[length].model, first->model) == 0)
        length++;
    return length;
}

/* Against the lower median of the others, so that half of the ranks may be slow together. */
static void compare(struct stragglers *s, int count)
{
    const struct entry *end = s->entries + count;
    qsort(s->entries, (size_t)count, sizeof *s->entries, by_model_and_cost);
    double best = INFINITY;
    int length;
    for (const struct entry *group = s->entries; group < end; group += length) {
        length = model_length(group, end);
        best = fmin(best, group[(length - 1) / 2].cost);
    }
    for (const struct entry *group = s->entries; group < end; group += length) {
        length = model_length(group, end);
        int middle = (length - 2) / 2;
        for (int i = 0; i < length; i++) {
            struct runner *runner = &s->runners[group[i].rank];
            double others = group[length == 1 ? 0 : middle + (i <= middle)].cost;
            series_add(&runner->lag, group[i].cost / others);
            series_add(&runner->model_lag, group[(length - 1) / 2].cost / best);
        }
    }
}

/* The job's speed, as a part of what it would be if the slow ranks were like their peers. A program
 * that reports its work may be sharing it out by speed, and would then do so again. */
static double speed_left(const struct stragglers *s)
{
    double longest = 0, healed_longest = 0, work = 0, speed = 0, healed_speed = 0;
    for (const struct runner *r = s->runners; r < s->runners + s->scene->rank_count; r++) {
        double ratio = fmax(series_slowness(s, &r->lag), 1);
        if (r->share <= 0)
            continue;
        longest = fmax(longest, r->share);
        healed_longest = fmax(healed_longest, r->share / ratio);
        work += r->work;
        speed += r->work / r->share;
        healed_speed += r->work / r->share * ratio;
    }
    if (s->has_timings && longest < RECOVERED * work / speed)
        healed_longest = longest * speed / healed_speed;
    return fmax(0.01, 1 - (longest - healed_longest) / fmax(longest, 1));
}

static void name_slow_ranks(struct stragglers *s)
{
    struct rank_set slow = {0}, recovered = {0};
    double worst = 0;
    for (int i = 0; i < s->scene->rank_count; i++) {
        struct runner *runner = &s->runners[i];
        double ratio = runner->is_named ? 0 : series_slowness(s, &runner->lag);
        if (ratio && (s->has_timings || runner->share * (1 - 1 / ratio) >= LEAST_LOSS)) {
            rank_set_add(&slow, i);
            worst = fmax(worst, ratio);
            runner->is_named = true;
        } else if (runner->is_named && has_recovered(&runner->lag)) {
            rank_set_add(&recovered, i);
            runner->is_named = false;
        }
    }
    if (slow.count) {
        struct buffer text = {0};
        scene_name(s->scene, &slow, &text);
        buffer_printf(&text,
                      " %s %.0f%% longer than the others for the same work: the job runs at %.0f%% "
                      "of its speed",
                      slow.count == 1 ? "takes" : "take up to", 100 * (worst - 1),
                      100 * speed_left(s));
        scene_warn(s->scene, WARNING_STRAGGLER, &slow, &text);
    }
    if (recovered.count)
        scene_all_clear(s->scene, WARNING_STRAGGLER, &recovered, "as fast as the others again");
    rank_set_free(&slow);
    rank_set_free(&recovered);
}

static void mention_slowest_model(struct stragglers *s)
{
    const char *model = "";
    double worst = 0;
    for (int i = 0; i < s->scene->rank_count; i++) {
        double ratio = series_slowness(s, &s->runners[i].model_lag);
        if (ratio > worst) {
            worst = ratio;
            model = s->scene->ranks[i].model;
        }
    }
    if (!worst)
        return;
    struct rank_set owners = {0};
    struct buffer text = {0};
    for (int i = 0; i < s->scene->rank_count; i++)
        if (strcmp(s->scene->ranks[i].model, model) == 0)
            rank_set_add(&owners, i);
    scene_name(s->scene, &owners, &text);
    buffer_printf(&text, ": %s takes %.0f%% longer than the job's fastest model, which is no fault",
                  *model ? model : "the CPU", 100 * (worst - 1));
    s->scene->say(s->scene->context, NULL, text.data);
    *s->said_model = true;
    buffer_free(&text);
    rank_set_free(&owners);
}

static void begin_block(struct stragglers *s, int64_t now_ms)
{
    s->block_ms = now_ms;
    for (int i = 0; i < s->scene->rank_count; i++) {
        s->runners[i].start = s->scene->ranks[i].vitals;
        s->runners[i].start_ms = s->scene->ranks[i].node->heard_ms;
    }
}

static void end_block(struct stragglers *s, int64_t now_ms)
{
    s->starts_ms[s->blocks++ % USUAL_WINDOW] = s->block_ms;
    s->shortest_window = USUAL_WINDOW;
    for (int length = MIN(s->blocks, USUAL_WINDOW); length >= FEWEST_BLOCKS; length--)
        if (now_ms - s->starts_ms[(s->blocks - length) % USUAL_WINDOW] >= STEADY_MS)
            s->shortest_window = length;
    int count = 0;
    for (int i = 0; i < s->scene->rank_count; i++) {
        s->entries[count] = (struct entry){.model = s->scene->ranks[i].model, .rank = i};
        count += measure(s, i, &s->entries[count].cost);
    }
    compare(s, count);
    pool_variances(s);
    name_slow_ranks(s);
    if (!*s->said_model)
        mention_slowest_model(s);
}

/* Samples must be cut just after a collective, or a long step's work and wait would be parted. */
static bool has_stepped(const struct stragglers *s, int rank)
{
    const struct rank_vitals *vitals = &s->scene->ranks[rank].vitals;
    return progress_of(s, vitals) > progress_of(s, &s->runners[rank].start) &&
           (s->has_timings || vitals->quiet_ms < 3 * VITALS_MS);
}

void stragglers_judge(struct stragglers *s, int64_t now_ms)
{
    if (now_ms - s->block_ms < BLOCK_MS)
        return;
    int timed = 0, advanced = 0, count = s->scene->rank_count;
    for (int i = 0; i < count; i++) {
        timed += s->scene->ranks[i].vitals.busy_us > 0;
        advanced += has_stepped(s, i);
    }
    if (!s->has_timings && 2 * timed > count) {
        s->has_timings = true;
        for (int i = 0; i < count; i++)
            s->runners[i] = (struct runner){.is_named = s->runners[i].is_named};
    } else if (advanced < count && (2 * advanced <= count || now_ms - s->block_ms < IDLE_RANK_MS)) {
        return;
    } else if (s->block_ms) {
        end_block(s, now_ms);
    }
    begin_block(s, now_ms);
}

struct stragglers *stragglers_create(const struct scene *scene, bool *said_model)
{
    struct stragglers *s = xcalloc(1, sizeof *s);
    s->scene = scene;
    s->said_model = said_model;
    s->runners = xcalloc((size_t)scene->rank_count, sizeof *s->runners);
    s->entries = xcalloc((size_t)scene->rank_count, sizeof *s->entries);
    return s;
}

void stragglers_destroy(struct stragglers *s)
{
    if (!s)
        return;
    free(s->runners);
    free(s->entries);
    free(s);
}
