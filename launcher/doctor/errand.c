#include "launcher/doctor/errand.h"

#include "base/json_text.h"
#include "base/strv.h"
#include "rendezvous/timer.h"

enum { POLL_MS = 250 };

struct state {
    const struct errand *errand;
    struct capture *capture;
    json_t *answer;
};

static const char *last_line(const struct buffer *output, struct strv *lines)
{
    strv_free(lines);
    strv_split(lines, buffer_text(output), "\r\n");
    return lines->count ? lines->items[lines->count - 1] : "";
}

static void finished_cb(void *context, const struct capture_result *result)
{
    struct state *state = context;
    struct strv lines = {0};
    state->capture = NULL;
    if (!result->exit_code)
        state->answer = json_loads(last_line(&result->out, &lines), 0, NULL);
    if (!json_is_object(state->answer)) {
        struct error why;
        if (result->timed_out)
            error_write(&why, "no answer in %d s", (int)(state->errand->timeout_ms / 1000));
        else
            error_write(&why, "status %d: %.300s", result->exit_code,
                        last_line(&result->err, &lines));
        json_decref(state->answer);
        state->answer = json_pack("{so}", "error", json_text(why.text));
    }
    strv_free(&lines);
}

static void poll_cb(void *context)
{
    struct state *state = context;
    if (state->capture && state->errand->is_cancelled(state->errand->context)) {
        capture_cancel(state->capture);
        state->capture = NULL;
    }
}

json_t *errand_run(struct children *children, const struct errand *errand)
{
    struct state state = {.errand = errand};
    struct capture_request request = {.argv = errand->argv, .timeout_ms = errand->timeout_ms};
    struct error error;
    state.capture = capture_start(children, &request, finished_cb, &state, &error);
    if (!state.capture)
        return json_pack("{so}", "error", json_text(error.text));
    struct timer *poll = timer_new(children_base(children), poll_cb, &state);
    if (errand->is_cancelled)
        timer_every(poll, POLL_MS);
    while (state.capture)
        event_base_loop(children_base(children), EVLOOP_ONCE);
    timer_free(poll);
    return state.answer;
}
