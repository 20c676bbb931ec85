#include "trainer/run/saver.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "trainer/job/devices.h"

enum { KEPT_CHECKPOINTS = 3, TAKE_OVER_TRIES = 20, TAKE_OVER_PAUSE_US = 5000 };

static json_t *header_of(const struct run *run)
{
    const struct adapter *adapter = run->model->adapter;
    json_t *tensors = json_array();
    for (size_t t = 0; t < adapter->tensor_count; t++) {
        const struct adapter_tensor *tensor = &adapter->tensors[t];
        json_array_append_new(tensors, json_pack("[ssii]", tensor->module, tensor->is_b ? "B" : "A",
                                                 tensor->rows, tensor->columns));
    }
    return json_pack("{sI sI sI so so ss* sb}", "step", (json_int_t)run->history.step, "steps",
                     (json_int_t)run->lr.steps, "parameters", (json_int_t)adapter->length,
                     "identity", identity_to_json(&run->identity), "tensors", tensors, "eval_data",
                     run->eval_data, "eval_data_changed", run->eval_data_changed);
}

static int copy_vectors(struct saver *saver, struct error *error)
{
    struct device *device = saver->run->device;
    struct checkpoint *checkpoint = &saver->checkpoint;
    size_t bytes = checkpoint->parameters * sizeof(float);
    if (!(saver->copy = malloc(VECTOR_COUNT * bytes)))
        return error_set(error, "out of host memory for a checkpoint of %zu MiB",
                         VECTOR_COUNT * bytes >> 20);
    for (int i = 0; i < VECTOR_COUNT; i++) {
        float *host = saver->copy + i * checkpoint->parameters;
        if (device->ops->download(device, host, checkpoint->vectors[i], bytes, error) < 0)
            return -1;
        checkpoint->vectors[i] = host;
    }
    return 0;
}

static int take_state(struct saver *saver, struct error *error)
{
    const struct run *run = saver->run;
    struct checkpoint *checkpoint = &saver->checkpoint;
    if (checkpoint_create(checkpoint, header_of(run), error) < 0)
        return -1;
    checkpoint->records = xcalloc(checkpoint->step + 1, sizeof(struct record));
    memcpy(checkpoint->records, run->history.records,
           (checkpoint->step + 1) * sizeof(struct record));
    checkpoint->vectors[VECTOR_VALUES] = run->model->adapter->values;
    checkpoint->vectors[VECTOR_MEANS] = run->optimizer.means;
    checkpoint->vectors[VECTOR_SQUARES] = run->optimizer.squares;
    return device_is_cpu(run->device) ? 0 : copy_vectors(saver, error);
}

/* Keeps `step` and those before it, `kept` in all. It counts back from there since a newer file can
 * only be a damaged one, and must not push out these. Returns whether any was removed. */
static bool remove_old(const char *folder, int64_t step, int kept)
{
    bool removed = false;
    for (int age = 1; (step = checkpoint_newest(folder, step)) > 0; age++) {
        char *path = checkpoint_path(folder, step);
        removed |= age >= kept && unlink(path) == 0;
        free(path);
    }
    return removed;
}

/* Otherwise a disk with room for just the kept checkpoints would never get another. */
static bool make_room(const struct output *output)
{
    return (errno == ENOSPC || errno == EDQUOT) &&
           remove_old(output->checkpoints, output->sound_step, 1);
}

static int draft_checkpoint(const struct saver *saver, struct file_draft *draft,
                            struct error *error)
{
    const struct output *output = &saver->run->output;
    const struct checkpoint *checkpoint = &saver->checkpoint;
    for (size_t i = 0; i < checkpoint->parameters; i++)
        if (!isfinite(checkpoint->vectors[VECTOR_VALUES][i]))
            return error_set(error, "the adapter is not finite; a lower --lr may help");
    /* The folder may have been removed since the start, to free some room. */
    if (file_make_directories(output->checkpoints, 0777, error) < 0)
        return -1;
    char *path = checkpoint_path(output->checkpoints, checkpoint->step);
    int result;
    do {
        file_draft_start(draft, path, 0666);
        checkpoint_write(checkpoint, draft);
    } while ((result = file_draft_sync(draft, error)) < 0 && make_room(output));
    free(path);
    return result;
}

static int write_adapter(const struct saver *saver, const char *folder, struct error *error)
{
    const struct run *run = saver->run;
    int result;
    do
        result = run->family->write_adapter(run->model, folder,
                                            saver->checkpoint.vectors[VECTOR_VALUES], error);
    while (result < 0 && make_room(&run->output));
    return result;
}

/* Sound files keep their times, so that --pull and its like do not fetch them again. */
static int mend_adapter(const struct saver *saver, struct error *error)
{
    const char *out = saver->run->output.folder;
    char *scratch = xasprintf("%s/.adapter.tmp", out);
    bool done =
        file_remove_tree(scratch, error) == 0 && file_make_directories(scratch, 0777, error) == 0 &&
        write_adapter(saver, scratch, error) == 0 && output_move_changed(scratch, out, error) == 0;
    file_remove_tree(scratch, &(struct error){0});
    free(scratch);
    return done ? 0 : -1;
}

static int publish(const struct saver *saver, struct file_draft *draft, struct error *error)
{
    struct run *run = saver->run;
    const struct checkpoint *checkpoint = &saver->checkpoint;
    if (file_draft_publish(draft, error) < 0)
        return -1;
    run->output.sound_step = checkpoint->step;
    remove_old(run->output.checkpoints, checkpoint->step, KEPT_CHECKPOINTS);
    return write_adapter(saver, run->output.folder, error);
}

/* Frees the copies, and puts a failure in its context. */
static int conclude(struct saver *saver, int result, struct error *error)
{
    long long step = saver->checkpoint.step;
    free(saver->copy);
    saver->copy = NULL;
    free(saver->checkpoint.records);
    checkpoint_free(&saver->checkpoint);
    return result < 0
               ? error_prefix(error, "cannot save step %lld (the last good save is kept)", step)
               : 0;
}

static void *write_in_background(void *context)
{
    struct saver *saver = context;
    struct file_draft draft;
    int result = draft_checkpoint(saver, &draft, &saver->error);
    TEMP_FAILURE_RETRY(sem_wait(&saver->decided));
    if (result == 0 && saver->approved)
        result = publish(saver, &draft, &saver->error);
    else if (result == 0)
        file_draft_drop(&draft);
    saver->result = conclude(saver, result, &saver->error);
    saver->finished = true;
    return NULL;
}

static void decide(struct saver *saver, bool approved)
{
    if (!saver->undecided)
        return;
    saver->undecided = false;
    saver->approved = approved && output_may_write(&saver->run->output);
    sem_post(&saver->decided);
}

void saver_approve(struct saver *saver)
{
    decide(saver, true);
}

void saver_let_go(struct saver *saver)
{
    if (device_is_cpu(saver->run->device))
        saver_collect(saver, true);
}

void saver_collect(struct saver *saver, bool wait)
{
    if (!saver->busy || !(wait || saver->finished))
        return;
    decide(saver, false);
    pthread_join(saver->thread, NULL);
    sem_destroy(&saver->decided);
    saver->busy = false;
    saver->finished = false;
    if (saver->result < 0 && saver->approved)
        job_note(saver->run->job, "%s", saver->error.text);
}

void saver_start(struct saver *saver)
{
    if (!output_may_write(&saver->run->output))
        return;
    saver_collect(saver, true);
    struct error error;
    sem_init(&saver->decided, 0, 0);
    int result = take_state(saver, &error);
    if (result == 0 && (errno = pthread_create(&saver->thread, NULL, write_in_background, saver)))
        result = error_errno(&error, "cannot start a thread");
    saver->busy = saver->undecided = result == 0;
    if (result < 0 && conclude(saver, result, &error) < 0)
        job_note(saver->run->job, "%s", error.text);
}

/* The folder may have been removed since. */
static bool has_checkpoint(const struct run *run)
{
    int64_t step = run->history.step;
    return run->is_as_resumed && checkpoint_newest(run->output.checkpoints, step + 1) == step;
}

static int write_now(const struct saver *saver, struct error *error)
{
    struct file_draft draft;
    if (has_checkpoint(saver->run))
        return mend_adapter(saver, error);
    return draft_checkpoint(saver, &draft, error) < 0 ? -1 : publish(saver, &draft, error);
}

int saver_save(struct saver *saver, struct error *error)
{
    if (!output_may_write(&saver->run->output))
        return 0;
    bool begun = saver->undecided; /* and so of this very step */
    saver_approve(saver);
    saver_collect(saver, true);
    if (begun && saver->result == 0)
        return 0;
    bool saved = take_state(saver, error) == 0 && write_now(saver, error) == 0;
    return conclude(saver, saved ? 0 : -1, error);
}

static bool is_on_disk(const struct run *run)
{
    return checkpoint_newest(run->output.checkpoints, INT64_MAX) >= run->history.step;
}

/* A dying writer's sockets close just before its lock does, hence the short wait. */
static bool must_stand_in(struct run *run)
{
    for (int try = 0; try < TAKE_OVER_TRIES && !is_on_disk(run); try++) {
        if (output_take_over(&run->output))
            return !is_on_disk(run);
        usleep(TAKE_OVER_PAUSE_US);
    }
    return false;
}

void saver_rescue(struct saver *saver)
{
    struct run *run = saver->run;
    if (run->history.step == 0 || !(output_may_write(&run->output) || must_stand_in(run)))
        return;
    struct error error;
    if (saver_save(saver, &error) < 0 ||
        history_write(&run->history, run->output.folder, &error) < 0)
        job_note(run->job, "%s", error.text);
    else
        job_note(run->job, "saved step %lld in %s; the same command resumes from it",
                 (long long)run->history.step, run->output.folder);
}
