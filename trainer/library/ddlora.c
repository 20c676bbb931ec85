/* The public calls. */
#include "trainer/ddlora.h"

#include <errno.h>
#include <stdlib.h>

#include "base/strv.h"
#include "trainer/check/bench.h"
#include "trainer/check/selfcheck.h"
#include "trainer/job/job.h"
#include "trainer/library/generate.h"
#include "trainer/ops/ulimits.h"
#include "trainer/run/train.h"

const char *ddlora_version(void)
{
    return PACKAGE_VERSION;
}

const struct ddlora_option *ddlora_option(size_t index)
{
    return options_describe(index);
}

struct ddlora *ddlora_create(void)
{
    struct ddlora *job = xcalloc(1, sizeof *job);
    options_start(&job->options);
    return job;
}

void ddlora_destroy(struct ddlora *job)
{
    if (job)
        options_free(&job->options);
    free(job);
}

enum ddlora_status ddlora_set(struct ddlora *job, const char *name, const char *value)
{
    return options_set(&job->options, name, value, &job->error) < 0 ? DDLORA_USAGE : DDLORA_OK;
}

const char *ddlora_error(const struct ddlora *job)
{
    return job->error.text;
}

void ddlora_on_note(struct ddlora *job, ddlora_text_fn *on_note, void *context)
{
    job->on_note = on_note;
    job->note_context = context;
}

static enum ddlora_status begin(struct ddlora *job, enum ddlora_command command)
{
    if (options_check(&job->options, command, &job->error) < 0 ||
        place_read(&job->place, &job->error) < 0)
        return DDLORA_USAGE;
    ulimit_bound_arenas(job_threads(job));
    return signals_divert(&job->signals, &job->error) < 0 ? DDLORA_FAILED : DDLORA_OK;
}

/* A library, a model's file and a GPU's driver are all mapped before there is a plan. */
static void name_ulimit(struct error *error)
{
    const char *const signs[] = {strerror(ENOMEM), "failed to map", "out of memory",
                                 "out of host memory", "not enough memory to"};
    struct ulimit limit = ulimit_tightest();
    for (size_t i = 0; limit.name && i < COUNT_OF(signs); i++) {
        if (strstr(error->text, signs[i])) {
            error_write(error, "%s (%s allows %zu MiB)", error->text, limit.name,
                        limit.bytes >> 20);
            return;
        }
    }
}

static enum ddlora_status end(struct ddlora *job, int result)
{
    signals_restore(&job->signals);
    if (result == 0)
        return DDLORA_OK;
    name_ulimit(&job->error);
    /* A stop must not hide a fault of this rank's own. Peers that were stopped too are none. */
    const char *text = job->error.text;
    if (!job->stop || !(text_ends_with(text, "stopped") || strstr(text, "lost a peer")))
        return DDLORA_FAILED;
    error_write(&job->error, "stopped");
    return DDLORA_STOPPED;
}

enum ddlora_status ddlora_train(struct ddlora *job, ddlora_step_fn *on_step, void *context)
{
    enum ddlora_status status = begin(job, DDLORA_TRAIN);
    return status == DDLORA_OK ? end(job, train(job, on_step, context)) : status;
}

enum ddlora_status ddlora_generate(struct ddlora *job, ddlora_text_fn *on_piece, void *context)
{
    enum ddlora_status status = begin(job, DDLORA_GENERATE);
    return status == DDLORA_OK ? end(job, generate(job, on_piece, context)) : status;
}

enum ddlora_status ddlora_selfcheck(struct ddlora *job)
{
    enum ddlora_status status = begin(job, DDLORA_SELFCHECK);
    return status == DDLORA_OK ? end(job, selfcheck(job)) : status;
}

enum ddlora_status ddlora_bench(struct ddlora *job, ddlora_speed_fn *on_speed, void *context)
{
    enum ddlora_status status = begin(job, DDLORA_BENCH);
    return status == DDLORA_OK ? end(job, bench(job, on_speed, context)) : status;
}

int ddlora_stop(struct ddlora *job)
{
    job->stop = 1;
    return job->training;
}

void ddlora_save(struct ddlora *job)
{
    job->save = 1;
}
