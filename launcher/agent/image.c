#include "launcher/agent/image.h"

#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/os/lines.h"
#include "launcher/spawn/docker.h"
#include "launcher/spawn/piped.h"
#include "launcher/spawn/tail.h"
#include "rendezvous/timer.h"

enum {
    ANSWER_LIMIT_MS = 60000,
    PROGRESS_MS = 10000,
    STALL_LIMIT_MS =
        2 * 3600000, /* Docker says nothing while it gets one layer, of perhaps 10 GB */
};

struct image {
    const struct prepared *node;
    const struct strv *env;
    struct capture *question;
    bool is_rootless, was_pulled;

    struct piped *pull;
    struct timer *progress;
    struct lines lines;
    struct buffer errors;
    int layers, layers_done;
    int64_t heard_ms;

    image_cb *callback;
    void *context;
};

static void fail(struct image *image, const struct buffer *errors)
{
    char *words = tail_summary(errors);
    char *why = docker_explain(*words ? words : "Docker does not answer", image->node->job->image);
    image->callback(image->context, why, false);
    free(why);
    free(words);
}

static void ask(struct image *image, char *const *argv, capture_cb *callback)
{
    struct capture_request request = {
        .argv = argv, .env = image->env->items, .timeout_ms = ANSWER_LIMIT_MS};
    struct error unused;
    image->question = capture_start(image->node->children, &request, callback, image, &unused);
    if (!image->question)
        image->callback(image->context, "--image needs Docker, and there is no docker on the PATH",
                        false);
}

static void inspect(struct image *image);

static void pull_data_cb(void *context, enum piped_stream stream, const char *bytes, size_t length)
{
    struct image *image = context;
    struct buffer text = {0};
    struct strv lines = {0};
    image->heard_ms = clock_now_ms();
    if (stream == PIPED_ERR)
        tail_add(&image->errors, bytes, length);
    else
        lines_feed(&image->lines, bytes, length, &text);
    strv_split(&lines, buffer_text(&text), "\n");
    for (size_t i = 0; i < lines.count; i++) {
        image->layers += text_ends_with(lines.items[i], ": Pulling fs layer");
        image->layers_done += text_ends_with(lines.items[i], ": Pull complete");
    }
    strv_free(&lines);
    buffer_free(&text);
}

static void say_progress(const struct image *image)
{
    session_say(image->node->session, CHANNEL_NODE_NOTICE, "pulling %s: %d of %d layers",
                image->node->job->image, image->layers_done, image->layers);
}

static void progress_cb(void *context)
{
    struct image *image = context;
    if (clock_now_ms() - image->heard_ms >= STALL_LIMIT_MS)
        piped_signal(image->pull, SIGKILL);
    else
        say_progress(image);
}

static void pulled_cb(void *context, int wait_status)
{
    struct image *image = context;
    timer_stop(image->progress);
    if (wait_status) {
        fail(image, &image->errors);
        return;
    }
    say_progress(image);
    inspect(image);
}

static void pull(struct image *image)
{
    static const struct piped_handlers handlers = {pull_data_cb, pulled_cb};
    const struct prepared *node = image->node;
    char *argv[] = {"docker", "pull", (char *)node->job->image, NULL};
    struct error error;
    session_say(node->session, CHANNEL_NODE_NOTICE, "pulling %s", node->job->image);
    image->was_pulled = true;
    image->heard_ms = clock_now_ms();
    image->pull = piped_create(node->children, (struct piped_options){0}, &handlers, image, &error);
    if (!image->pull || piped_start(image->pull, argv, image->env->items, &error) < 0)
        image->callback(image->context, error.text, false);
    else
        timer_every(image->progress, PROGRESS_MS);
}

/* Not the image's id, which differs between Docker's two image stores. */
static void report_build(const struct image *image, const struct buffer *description)
{
    uint8_t hash[crypto_generichash_BYTES_MIN];
    char hex[13];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)buffer_text(description),
                       description->length, NULL, 0);
    session_say(image->node->session, CHANNEL_IMAGE, "built %.19s, contents %s",
                buffer_text(description), sodium_bin2hex(hex, sizeof hex, hash, sizeof hex / 2));
}

static void inspected_cb(void *context, const struct capture_result *result)
{
    struct image *image = context;
    image->question = NULL;
    if (!result->exit_code) {
        report_build(image, &result->out);
        image->callback(image->context, NULL, image->is_rootless);
    } else if (!image->was_pulled && strcasestr(buffer_text(&result->err), "no such image")) {
        pull(image);
    } else {
        fail(image, &result->err);
    }
}

static void inspect(struct image *image)
{
    ask(image,
        (char *[]){"docker", "image", "inspect", "--format={{.Created}} {{.RootFS.Layers}}",
                   (char *)image->node->job->image, NULL},
        inspected_cb);
}

static void engine_described_cb(void *context, const struct capture_result *result)
{
    struct image *image = context;
    image->question = NULL;
    image->is_rootless = strstr(buffer_text(&result->out), "rootless") != NULL;
    if (result->exit_code)
        fail(image, &result->err);
    else
        inspect(image);
}

struct image *image_fetch(const struct prepared *node, const struct strv *env, image_cb *callback,
                          void *context)
{
    struct image *image = xcalloc(1, sizeof *image);
    *image =
        (struct image){.node = node,
                       .env = env,
                       .progress = timer_new(children_base(node->children), progress_cb, image),
                       .callback = callback,
                       .context = context};
    lines_init(&image->lines, "", LINES_VERBATIM);
    ask(image, (char *[]){"docker", "version", "--format={{.Server.Components}}", NULL},
        engine_described_cb);
    return image;
}

void image_destroy(struct image *image)
{
    if (!image)
        return;
    capture_cancel(image->question);
    piped_destroy(image->pull);
    timer_free(image->progress);
    lines_free(&image->lines);
    buffer_free(&image->errors);
    free(image);
}
