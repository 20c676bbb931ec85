#include "launcher/spawn/local.h"

#include <stdlib.h>

#include "launcher/os/process.h"
#include "launcher/spawn/piped.h"
#include "launcher/spawn/tail.h"

struct local_start {
    struct piped *piped;
    struct buffer out, err;
    const struct agent_start_handlers *handlers;
    void *context;
};

static void data_cb(void *context, enum piped_stream stream, const char *bytes, size_t length)
{
    struct local_start *start = context;
    tail_add(stream == PIPED_OUT ? &start->out : &start->err, bytes, length);
    if (stream == PIPED_OUT && text_ends_with(buffer_text(&start->out), AGENT_GREETING)) {
        int to_agent, from_agent;
        piped_release(start->piped, &to_agent, &from_agent);
        start->handlers->ready(start->context, to_agent, from_agent);
    }
}

static void exited_cb(void *context, int wait_status)
{
    struct local_start *start = context;
    int code = process_exit_code(wait_status);
    char *said = tail_summary(&start->err);
    char *why = *said ? xstrdup(said) : xasprintf("the agent ended with status %d", code);
    start->handlers->ended(start->context, code, why);
    free(why);
    free(said);
    local_start_cancel(start);
}

struct local_start *local_start(struct children *children, char *const *argv, char *const *env,
                                const struct agent_start_handlers *handlers, void *context,
                                struct error *error)
{
    static const struct piped_handlers piped_handlers = {data_cb, exited_cb};
    struct local_start *start = xcalloc(1, sizeof *start);
    *start = (struct local_start){.handlers = handlers, .context = context};
    start->piped = piped_create(children, (struct piped_options){.input = true}, &piped_handlers,
                                start, error);
    if (start->piped && piped_start(start->piped, argv, env, error) == 0)
        return start;
    local_start_cancel(start);
    return NULL;
}

void local_start_signal(const struct local_start *start, int number)
{
    piped_signal(start->piped, number);
}

void local_start_cancel(struct local_start *start)
{
    piped_destroy(start->piped);
    buffer_free(&start->out);
    buffer_free(&start->err);
    free(start);
}
