/* libddlora: LoRA fine-tuning on CPUs and NVIDIA GPUs, on one machine or many.
 *
 * Make a job, set its options by the names of ddtrain's flags, and run it. A process becomes one
 * rank of several through torchrun's environment variables. The library prints nothing and handles
 * no signal. Callbacks run on the calling thread. Link with `pkg-config --libs ddlora`. */
#ifndef DDLORA_H
#define DDLORA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum ddlora_status {
    DDLORA_OK,
    DDLORA_FAILED,  /* ddlora_error says why */
    DDLORA_USAGE,   /* an option is wrong or missing; ddlora_error says which */
    DDLORA_STOPPED, /* by ddlora_stop; training the same job again resumes it */
};

enum ddlora_command {
    DDLORA_TRAIN = 1,
    DDLORA_GENERATE = 2,
    DDLORA_SELFCHECK = 4,
    DDLORA_BENCH = 8,
};

/* Later versions may add members to the end of these three. */
struct ddlora_option {
    const char *name;  /* without dashes in front */
    const char *value; /* what to call the value in a help text */
    unsigned commands; /* the ddlora_commands that read it */
    const char *help;
};

struct ddlora_step {
    int64_t step, steps; /* from 1 */
    int64_t tokens;      /* over all ranks */
    double loss;         /* before this step's update */
    double grad_norm;    /* before clipping */
    double lr, seconds;
    double eval_loss; /* after the update; NaN where it was not evaluated */
};

struct ddlora_speed {
    int rank, ranks;
    const char *host, *device, *dtype;
    int64_t tokens; /* in each step, on this rank */
    /* Medians over the steps: all of one, this rank's own work, and summing the gradients. */
    double step_seconds, compute_seconds, sum_seconds;
    double loss, grad_norm;
    size_t planned_bytes;
};

struct ddlora;

typedef void ddlora_text_fn(void *context, const char *text, size_t length);
typedef void ddlora_step_fn(void *context, const struct ddlora_step *step);
typedef void ddlora_speed_fn(void *context, const struct ddlora_speed *speed);

const char *ddlora_version(void);
/* The options, from index 0; NULL after the last. */
const struct ddlora_option *ddlora_option(size_t index);

struct ddlora *ddlora_create(void);
/* Accepts NULL. */
void ddlora_destroy(struct ddlora *job);
/* Copies the value. */
enum ddlora_status ddlora_set(struct ddlora *job, const char *name, const char *value);
/* The last failure, in one line. Valid until the next call on the job. */
const char *ddlora_error(const struct ddlora *job);
/* Receives lines for the user, each NUL-terminated and without a newline. */
void ddlora_on_note(struct ddlora *job, ddlora_text_fn *on_note, void *context);

/* Trains, or resumes, to the last step. `on_step` may be NULL, and is called on rank 0 only. */
enum ddlora_status ddlora_train(struct ddlora *job, ddlora_step_fn *on_step, void *context);
/* Answers the prompt with the likeliest tokens. A piece may end inside a UTF-8 character. */
enum ddlora_status ddlora_generate(struct ddlora *job, ddlora_text_fn *on_piece, void *context);
/* Compares the device's ops, and a tiny model, with plain reference code. */
enum ddlora_status ddlora_selfcheck(struct ddlora *job);
/* Times training steps on random weights. `on_speed` is called once, on every rank. */
enum ddlora_status ddlora_bench(struct ddlora *job, ddlora_speed_fn *on_speed, void *context);

/* These two may be called from a signal handler or another thread. */

/* Makes the running call save the last completed step and return DDLORA_STOPPED, without waiting
 * for other ranks. The job stays stopped. Returns 0 if no training has begun, so that there is
 * nothing to save and the process may just exit. */
int ddlora_stop(struct ddlora *job);
/* Makes all ranks save after the current step, and go on. */
void ddlora_save(struct ddlora *job);

#ifdef __cplusplus
}
#endif

#endif
