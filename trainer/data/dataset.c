/* Tokenizing is thousands of times faster than training, so tokens are not stored: a row is read
 * and encoded again when its turn comes. A small file's text stays in memory, which lets it be a
 * pipe, or be edited during the run. A large file's rows are checked against a hash as they are
 * read. */
#include "trainer/data/dataset.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/strv.h"
#include "trainer/data/row_index.h"
#include "trainer/data/row_scan.h"

enum { KEPT_BYTES = 64 << 20, ENTRIES_AT_ONCE = 1 << 16 };
/* How long another process may take to make the index: somewhat more than one thread needs. */
enum { PATIENCE_MS = 30000, SLOWEST_BYTES_PER_MS = 15000 };

struct dataset {
    char *path;
    int fd;
    struct chat *chat;
    struct dataset_options options;
    struct dataset_summary summary;
    struct strv notes;

    struct row_index *index;
    bool is_large; /* or else the index's offsets are in `kept` */
    struct buffer kept;
    struct buffer text;
    struct sample sample;
};

struct survey {
    struct dataset *dataset;
    struct fingerprinter printer;
};

static void remark_if(struct row_index *index, bool applies, enum remark remark, int64_t line)
{
    if (applies && index->remarks[remark].rows++ == 0)
        index->remarks[remark].first_line = line;
}

static void survey_row(struct row_index *index, const struct scanned_row *row)
{
    bool is_cut = (size_t)row->size.tokens < row->uncut_tokens, is_sample = row->size.targets;
    int64_t line = row->row.line;
    if (index->rows++ == 0)
        snprintf(index->first_kind, sizeof index->first_kind, "%s", row->kind);
    index->longest_uncut = MAX(index->longest_uncut, row->uncut_tokens);
    remark_if(index, is_cut && is_sample, CUT, line);
    remark_if(index, row->had_targets && !is_sample, CUT_AWAY, line);
    remark_if(index, !row->had_targets, UNLABELLED, line);
    remark_if(index, row->spells_special, SPELLS_SPECIAL, line);
    remark_if(index, row->empty_response, EMPTY_RESPONSE, line);
    remark_if(index, strcmp(row->kind, index->first_kind) != 0, OTHER_KIND, line);
}

/* The index is the one thing that grows with the file, so running out is no crash. */
static int make_room(struct dataset *dataset, struct error *error)
{
    int64_t count = dataset->index->samples;
    if (count == MAX_SAMPLES)
        return error_set(error, "over the limit of %d samples", MAX_SAMPLES);
    if (count % ENTRIES_AT_ONCE)
        return 0;
    struct row_index *index = realloc(dataset->index, row_index_bytes(count + ENTRIES_AT_ONCE));
    if (!index)
        return error_set(error, "not enough memory for an index of over %" PRId64 " samples",
                         count);
    dataset->index = index;
    return 0;
}

static int index_row(struct dataset *dataset, const struct scanned_row *scanned,
                     struct error *error)
{
    const struct row *row = &scanned->row;
    struct row_entry entry = {row->offset, (uint32_t)row->length, scanned->hash, scanned->size};
    if (make_room(dataset, error) < 0)
        return -1;
    if (!dataset->is_large) {
        if (dataset->kept.length + row->length > KEPT_BYTES)
            return error_set(error, "data of over %d MiB must be a finished file, not a pipe",
                             KEPT_BYTES >> 20);
        entry.offset = (int64_t)dataset->kept.length;
        buffer_add(&dataset->kept, row->text, row->length);
    }
    dataset->index->entries[dataset->index->samples++] = entry;
    return 0;
}

static int add_row(void *context, const struct scanned_row *row, struct error *error)
{
    struct survey *survey = context;
    survey_row(survey->dataset->index, row);
    if (!row->size.targets)
        return 0;
    size_t bytes = (size_t)row->size.tokens * sizeof(int32_t);
    fingerprint_add(&survey->printer, row->ids, bytes);
    fingerprint_add(&survey->printer, row->labels + 1, bytes - sizeof(int32_t));
    return index_row(survey->dataset, row, error);
}

static int make_index(struct dataset *dataset, struct error *error)
{
    dataset->index = xcalloc(1, row_index_bytes(0));
    struct survey survey = {.dataset = dataset};
    struct fingerprinter contents;
    fingerprint_start(&survey.printer);
    fingerprint_start(&contents);
    struct row_reader reader = {.fd = dataset->fd, .path = dataset->path, .contents = &contents};
    int result = row_scan(&reader, dataset->chat, &dataset->options, add_row, &survey, error);
    row_reader_free(&reader);
    dataset->index->contents = fingerprint_finish(&contents);
    dataset->index->tokens = fingerprint_finish(&survey.printer);
    return result;
}

static int make_and_keep_index(struct dataset *dataset, struct fingerprint key, struct error *error)
{
    if (make_index(dataset, error) < 0)
        return -1;
    struct error problem;
    if (dataset->index->samples &&
        row_index_write(dataset->options.index_path, dataset->index, key, &problem) < 0)
        strv_take(&dataset->notes, xasprintf("%s will be checked again at the next start: %s",
                                             dataset->path, problem.text));
    return 0;
}

static int find_or_make_index(struct dataset *dataset, int64_t file_bytes, struct error *error)
{
    const struct dataset_options *options = &dataset->options;
    struct fingerprint key = row_index_key(file_bytes, dataset->chat, options);
    if ((dataset->index = row_index_read(dataset->fd, options, key)))
        return 0;
    int64_t patience_ms = PATIENCE_MS + file_bytes / SLOWEST_BYTES_PER_MS;
    int lock = row_index_lock(options->index_path, patience_ms, options->stop);
    dataset->index = row_index_read(dataset->fd, options, key);
    int result = dataset->index ? 0 : make_and_keep_index(dataset, key, error);
    row_index_unlock(options->index_path, lock);
    return result;
}

static void write_notes(struct dataset *dataset)
{
    const struct row_index *index = dataset->index;
    int32_t limit = dataset->options.seq_len;
    char *texts[REMARKS] = {
        [CUT] = xasprintf("cut to %d tokens (--seq-len; the longest row has %" PRIu64 ")", limit,
                          index->longest_uncut),
        [CUT_AWAY] = xasprintf("left out, having no response within %d tokens (--seq-len)", limit),
        [UNLABELLED] = xstrdup("left out, having nothing to learn"),
        [SPELLS_SPECIAL] = xstrdup("with a special token spelled out, which stays plain text "
                                   "(for data that is already formatted, use --chat-format raw)"),
        [EMPTY_RESPONSE] = xstrdup("with an empty response"),
        [OTHER_KIND] = xasprintf("of another kind than the first row (%s)", index->first_kind),
    };
    for (int i = 0; i < REMARKS; i++) {
        if (index->remarks[i].rows)
            strv_take(&dataset->notes,
                      xasprintf("%s: %" PRId64 " of %" PRId64 " rows %s, first on line %" PRId64,
                                dataset->path, index->remarks[i].rows, index->rows, texts[i],
                                index->remarks[i].first_line));
        free(texts[i]);
    }
}

static struct dataset_summary summarise(const struct row_index *index)
{
    struct dataset_summary summary = {.samples = index->samples, .fingerprint = index->tokens};
    for (int64_t i = 0; i < index->samples; i++) {
        struct sample_size size = index->entries[i].size;
        summary.tokens += size.tokens;
        summary.targets += size.targets;
        summary.longest = MAX(summary.longest, size.tokens);
    }
    return summary;
}

static int load(struct dataset *dataset, struct error *error)
{
    if (!dataset->options.prompt_field != !dataset->options.response_field)
        return error_set(error, "--prompt-field and --response-field go together");
    struct stat status;
    dataset->fd = open(dataset->path, O_RDONLY | O_CLOEXEC);
    if (dataset->fd < 0 || fstat(dataset->fd, &status) < 0)
        return error_errno(error, "cannot open %s", dataset->path);
    dataset->is_large = S_ISREG(status.st_mode) && status.st_size > KEPT_BYTES;
    bool may_keep = dataset->is_large && dataset->options.index_path;
    if (may_keep ? find_or_make_index(dataset, status.st_size, error) : make_index(dataset, error))
        return -1;
    if (!dataset->index->rows)
        return error_set(error, "%s has no rows", dataset->path);
    write_notes(dataset);
    dataset->summary = summarise(dataset->index);
    if (!dataset->summary.samples)
        return error_set(error, "there is nothing to train on: %s", dataset->notes.items[0]);
    return 0;
}

static char *copy_if_set(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

struct dataset *dataset_open(const char *path, struct chat *chat,
                             const struct dataset_options *options, struct error *error)
{
    struct dataset *dataset = xcalloc(1, sizeof *dataset);
    *dataset = (struct dataset){.path = xstrdup(path), .fd = -1, .chat = chat, .options = *options};
    dataset->options.prompt_field = copy_if_set(options->prompt_field);
    dataset->options.response_field = copy_if_set(options->response_field);
    dataset->options.index_path = copy_if_set(options->index_path);
    if (load(dataset, error) < 0) {
        dataset_close(dataset);
        return NULL;
    }
    return dataset;
}

void dataset_close(struct dataset *dataset)
{
    if (!dataset)
        return;
    file_close(&dataset->fd);
    free((char *)dataset->options.prompt_field);
    free((char *)dataset->options.response_field);
    free((char *)dataset->options.index_path);
    free(dataset->path);
    strv_free(&dataset->notes);
    free(dataset->index);
    buffer_free(&dataset->kept);
    buffer_free(&dataset->text);
    sample_free(&dataset->sample);
    free(dataset);
}

const struct dataset_summary *dataset_summary(const struct dataset *dataset)
{
    return &dataset->summary;
}

const char *const *dataset_notes(const struct dataset *dataset)
{
    static const char *const none[] = {NULL};
    return dataset->notes.count ? (const char *const *)dataset->notes.items : none;
}

struct sample_size dataset_sample_size(const struct dataset *dataset, int64_t sample)
{
    return dataset->index->entries[sample].size;
}

static const char *text_of(struct dataset *dataset, const struct row_entry *entry,
                           struct error *error)
{
    if (!dataset->is_large)
        return dataset->kept.data + entry->offset;
    char *text = buffer_reserve(&dataset->text, entry->length);
    ssize_t got = TEMP_FAILURE_RETRY(pread(dataset->fd, text, entry->length, entry->offset));
    if (got < 0)
        error_write_errno(error, "cannot read %s", dataset->path);
    else if (got != (ssize_t)entry->length || row_hash(text, entry->length) != entry->hash)
        error_write(error, "%s was changed during the run", dataset->path);
    else
        return text;
    return NULL;
}

int dataset_read(struct dataset *dataset, int64_t sample, int32_t *tokens, int32_t *targets,
                 struct error *error)
{
    const struct row_entry *entry = &dataset->index->entries[sample];
    struct scanned_row row = {
        .row = {.text = text_of(dataset, entry, error), .length = entry->length}};
    if (!row.row.text)
        return -1;
    if (row_scan_one(&row, dataset->chat, &dataset->options, &dataset->sample, error) < 0)
        return error_prefix(error, "%s", dataset->path);
    if (row.size.tokens != entry->size.tokens || row.size.targets != entry->size.targets)
        return error_set(error, "the index of %s is another build's; remove it from --out",
                         dataset->path);
    size_t count = (size_t)entry->size.tokens;
    memcpy(tokens, dataset->sample.tokens.ids, count * sizeof *tokens);
    memcpy(targets, sample_labels(&dataset->sample) + 1, (count - 1) * sizeof *targets);
    targets[count - 1] = NO_TARGET;
    return 0;
}
