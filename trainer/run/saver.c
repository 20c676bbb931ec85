#include "trainer/run/saver.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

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
    return json_pack("{sI sI sI so so}", "step", (json_int_t)run->history.step, "steps",
                     (json_int_t)run->lr.steps, "parameters", (json_int_t)adapter->length,
                     "identity", identity_to_json(&run->identity), "tensors", tensors);
}

static int copy_state(struct saver *saver, struct error *error)
{
    const struct run *run = saver->run;
    const struct adapter *adapter = run->model->adapter;
    const float *vectors[VECTOR_COUNT] = {adapter->values, run->optimizer.means,
                                          run->optimizer.squares};
    struct checkpoint *checkpoint = &saver->checkpoint;
    if (checkpoint_create(checkpoint, header_of(run), error) < 0)
        return -1;
    memcpy(checkpoint->records, run->history.records,
           (checkpoint->step + 1) * sizeof(struct record));
    for (int i = 0; i < VECTOR_COUNT; i++)
        if (run->device->ops->download(run->device, checkpoint->vectors[i], vectors[i],
                                       adapter_bytes(adapter), error) < 0)
            return -1;
    return 0;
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

static int write_checkpoint(struct output *output, const struct checkpoint *checkpoint,
                            struct error *error)
{
    /* The folder may have been removed since the start, to free some room. */
    if (file_make_directories(output->checkpoints, 0777, error) < 0)
        return -1;
    char *path = checkpoint_path(output->checkpoints, checkpoint->step);
    int result;
    do
        result =
            file_write_atomic(path, checkpoint->file.data, checkpoint->file.length, 0666, error);
    while (result < 0 && make_room(output));
    free(path);
    if (result < 0)
        return -1;
    output->sound_step = checkpoint->step;
    remove_old(output->checkpoints, checkpoint->step, KEPT_CHECKPOINTS);
    return 0;
}

static int write_files(struct saver *saver, struct error *error)
{
    struct run *run = saver->run;
    struct checkpoint *checkpoint = &saver->checkpoint;
    const float *values = checkpoint->vectors[VECTOR_VALUES];
    for (size_t i = 0; i < checkpoint->parameters; i++)
        if (!isfinite(values[i]))
            return error_set(error, "the adapter is not finite; a lower --lr may help");
    checkpoint_seal(checkpoint);
    if (write_checkpoint(&run->output, checkpoint, error) < 0)
        return -1;
    int result;
    do
        result = run->family->write_adapter(run->model, run->output.folder, values, error);
    while (result < 0 && make_room(&run->output));
    return result;
}

/* Frees the copy, and puts a failure in its context. */
static int conclude(struct saver *saver, int result, struct error *error)
{
    long long step = saver->checkpoint.step;
    checkpoint_free(&saver->checkpoint);
    return result < 0
               ? error_prefix(error, "cannot save step %lld (the last good save is kept)", step)
               : 0;
}

static void *write_in_background(void *context)
{
    struct saver *saver = context;
    saver->result = conclude(saver, write_files(saver, &saver->error), &saver->error);
    saver->finished = true;
    return NULL;
}

void saver_collect(struct saver *saver, bool wait)
{
    if (!saver->busy || !(wait || saver->finished))
        return;
    pthread_join(saver->thread, NULL);
    saver->busy = false;
    saver->finished = false;
    if (saver->result < 0)
        job_note(saver->run->job, "%s", saver->error.text);
}

void saver_start(struct saver *saver)
{
    if (!output_may_write(&saver->run->output))
        return;
    saver_collect(saver, true);
    struct error error;
    int result = copy_state(saver, &error);
    if (result == 0 && (errno = pthread_create(&saver->thread, NULL, write_in_background, saver)))
        result = error_errno(&error, "cannot start a thread");
    saver->busy = result == 0;
    if (result < 0 && conclude(saver, result, &error) < 0)
        job_note(saver->run->job, "%s", error.text);
}

int saver_save(struct saver *saver, struct error *error)
{
    if (!output_may_write(&saver->run->output))
        return 0;
    saver_collect(saver, true);
    return conclude(saver, copy_state(saver, error) < 0 ? -1 : write_files(saver, error), error);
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
