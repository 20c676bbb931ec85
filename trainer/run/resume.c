#include "trainer/run/resume.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "trainer/data/model_folder.h"
#include "trainer/run/checkpoint.h"

/* Beyond this run's own size, so that most other runs' can be read and told apart by name. */
#define SPARE_CHECKPOINT_BYTES ((size_t)1 << 30)

struct offer {
    int64_t step, bytes;
};

static int check_same_run(const struct run *run, const struct checkpoint *checkpoint,
                          struct error *error)
{
    const char *out = run->output.folder;
    struct error change;
    int result = identity_compare_saved(&run->identity,
                                        json_object_get(checkpoint->header, "identity"), &change);
    if (result == 0 && checkpoint->parameters != run->model->adapter->length)
        result = error_set(&change, "the adapter had %zu parameters", checkpoint->parameters);
    if (result == 0 && run->lr.steps < checkpoint->steps)
        result = error_set(&change, "it had %lld steps, which may grow but not shrink to %lld",
                           (long long)checkpoint->steps, (long long)run->lr.steps);
    if (result == 0)
        return 0;
    return error_set(error,
                     "%s holds another run: %s. To start a new run from its adapter, give "
                     "--init-adapter %s and another --out",
                     out, change.text, out);
}

static size_t size_limit(const struct run *run)
{
    return SPARE_CHECKPOINT_BYTES + VECTOR_COUNT * adapter_bytes(run->model->adapter) +
           (size_t)run->lr.steps * sizeof(struct record);
}

/* Leaves the checkpoint empty if the file is damaged. */
static int try_file(const struct run *run, int64_t step, struct checkpoint *checkpoint,
                    struct error *error)
{
    char *path = checkpoint_path(run->output.checkpoints, step);
    enum checkpoint_verdict verdict = CHECKPOINT_DAMAGED;
    struct stat status;
    if (stat(path, &status) == 0 && (size_t)status.st_size > size_limit(run)) {
        error_write(
            error,
            "at %lld MiB it is far larger than this run's, so it is another run's or damaged",
            (long long)status.st_size >> 20);
        verdict = CHECKPOINT_FOREIGN;
    } else if (file_read(path, size_limit(run), &checkpoint->file, error) == 0) {
        verdict = checkpoint_parse(checkpoint, error);
    } else if (errno != EIO && errno != ENOENT) {
        verdict = CHECKPOINT_FOREIGN; /* it may be sound, and an older one would undo its steps */
    }
    int result = 0;
    if (verdict == CHECKPOINT_DAMAGED) {
        job_note(run->job, "passing over the damaged checkpoint %s on %s: %s", path,
                 run->job->place.host, error->text);
        checkpoint_free(checkpoint);
    } else if (verdict == CHECKPOINT_FOREIGN) {
        result = error_prefix(error, "cannot resume from %s", path);
    } else {
        result = check_same_run(run, checkpoint, error);
    }
    free(path);
    return result;
}

static int read_own_newest(struct run *run, struct checkpoint *checkpoint, struct error *error)
{
    int64_t step = INT64_MAX;
    while (!checkpoint->header && (step = checkpoint_newest(run->output.checkpoints, step)) > 0)
        if (try_file(run, step, checkpoint, error) < 0)
            return -1;
    run->output.sound_step = step;
    return 0;
}

static int check_unused(const struct run *run, struct error *error)
{
    const char *out = run->output.folder;
    if (model_folder_has(out, run->family->adapter_file))
        return error_set(
            error,
            "%s holds an adapter but no sound checkpoint, and training would overwrite "
            "it. Give another --out, and --init-adapter %s to start from that adapter",
            out, out);
    if (checkpoint_newest(run->output.checkpoints, INT64_MAX) > 0)
        return error_set(error, "every checkpoint in %s is damaged: remove them to start again",
                         run->output.checkpoints);
    if (history_is_foreign(out))
        return error_set(error, "%s holds another program's metrics.jsonl: give another --out",
                         out);
    return 0;
}

static int receive(struct run *run, struct checkpoint *checkpoint, int root, size_t bytes,
                   struct error *error)
{
    if (root == run->job->place.rank)
        return group_broadcast(&run->group, checkpoint->file.data, bytes, root, error);
    checkpoint_free(checkpoint);
    char *room = buffer_reserve(&checkpoint->file, bytes);
    if (group_broadcast(&run->group, room, bytes, root, error) < 0)
        return -1;
    buffer_grew(&checkpoint->file, bytes);
    if (checkpoint_parse(checkpoint, error) != CHECKPOINT_SOUND)
        return error_prefix(error, "the checkpoint from rank %d arrived damaged", root);
    return 0;
}

static int share_newest(struct run *run, struct checkpoint *checkpoint, struct error *error)
{
    int ranks = run->job->place.ranks, root = 0;
    struct offer mine = {checkpoint->step, (int64_t)checkpoint->file.length};
    struct offer *offers = xcalloc(ranks, sizeof *offers);
    int result = group_gather(&run->group, &mine, sizeof mine, offers, error);
    for (int rank = 1; rank < ranks; rank++)
        root = offers[rank].step > offers[root].step ? rank : root;
    if (result == 0 && offers[root].step > 0)
        result = receive(run, checkpoint, root, (size_t)offers[root].bytes, error);
    free(offers);
    return result;
}

static int find(struct run *run, struct checkpoint *checkpoint, struct error *error)
{
    bool is_writer = run->output.is_writer;
    if ((is_writer && read_own_newest(run, checkpoint, error) < 0) ||
        share_newest(run, checkpoint, error) < 0 ||
        (is_writer && checkpoint->step == 0 && check_unused(run, error) < 0))
        return -1;
    /* No disk is written to until every writer has accepted its own. */
    return group_barrier(&run->group, error);
}

static void compare_eval_data(struct run *run, const json_t *header)
{
    const char *saved = json_string_value(json_object_get(header, "eval_data"));
    run->eval_data_changed = json_is_true(json_object_get(header, "eval_data_changed"));
    if (!run->eval_data) {
        run->eval_data = arena_strdup(&run->arena, saved);
    } else if (saved && strcmp(saved, run->eval_data) != 0) {
        job_announce(run->job, "--eval-data has changed: earlier held-out losses do not compare");
        run->eval_data_changed = true;
        if (run->history.step == run->lr.steps) /* to be scored anew */
            run->history.records[run->history.step].eval_loss = NAN;
    }
}

static int restore(struct run *run, const struct checkpoint *checkpoint, struct error *error)
{
    if (optimizer_open(&run->optimizer, run->model->adapter, error) < 0)
        return -1;
    struct device *device = run->device;
    size_t bytes = adapter_bytes(run->model->adapter);
    memcpy(run->start, checkpoint->vectors[VECTOR_VALUES], bytes);
    device->ops->upload(device, run->optimizer.means, checkpoint->vectors[VECTOR_MEANS], bytes);
    device->ops->upload(device, run->optimizer.squares, checkpoint->vectors[VECTOR_SQUARES], bytes);
    history_restore(&run->history, checkpoint->records, checkpoint->step);
    run->is_as_resumed = run->output.sound_step == checkpoint->step;
    job_announce(run->job, "resuming after step %lld of %lld", (long long)checkpoint->step,
                 (long long)run->lr.steps);
    compare_eval_data(run, checkpoint->header);
    return 0;
}

int resume(struct run *run, struct error *error)
{
    struct checkpoint checkpoint = {0};
    int result = find(run, &checkpoint, error);
    if (result == 0 && checkpoint.step > 0)
        result = restore(run, &checkpoint, error);
    checkpoint_free(&checkpoint);
    return result;
}
