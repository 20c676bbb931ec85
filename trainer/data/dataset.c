/* Tokenizing is thousands of times faster than training, so tokens are not stored: a row is read
 * and encoded again when its turn comes. The first rows' text stays in memory, which lets a small
 * file be a pipe, or be edited during the run. The others are checked against a hash as they are
 * read. */
#include "trainer/data/dataset.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/strv.h"
#include "trainer/data/row_scan.h"

enum { KEPT_BYTES = 64 << 20, MAX_SAMPLES = 1 << 28, ENTRIES_AT_ONCE = 1 << 16 };

struct entry {
    int64_t offset; /* in `kept` for the first `kept_count` samples, and then in the file */
    uint32_t length;
    uint32_t hash;
    struct sample_size size;
};

enum remark { CUT, CUT_AWAY, UNLABELLED, SPELLS_SPECIAL, EMPTY_RESPONSE, OTHER_KIND, REMARKS };

struct dataset {
    char *path;
    int fd;
    struct chat *chat;
    struct dataset_options options;
    struct dataset_summary summary;
    struct strv notes;

    struct entry *entries;
    struct buffer kept;
    int64_t kept_count;
    struct buffer text;
    struct sample sample;
};

/* What opening finds out on its way. */
struct survey {
    struct dataset *dataset;
    int64_t rows;
    size_t longest_uncut;
    const char *first_kind;
    struct {
        int64_t rows, first_line;
    } remarks[REMARKS];
    struct fingerprinter printer;
};

static void remark_if(struct survey *survey, bool applies, enum remark remark, int64_t line)
{
    if (applies && survey->remarks[remark].rows++ == 0)
        survey->remarks[remark].first_line = line;
}

static void survey_row(struct survey *survey, const struct scanned_row *row)
{
    bool is_cut = (size_t)row->size.tokens < row->uncut_tokens, is_sample = row->size.targets;
    int64_t line = row->row.line;
    if (survey->rows++ == 0)
        survey->first_kind = row->kind;
    if (row->uncut_tokens > survey->longest_uncut)
        survey->longest_uncut = row->uncut_tokens;
    remark_if(survey, is_cut && is_sample, CUT, line);
    remark_if(survey, row->had_targets && !is_sample, CUT_AWAY, line);
    remark_if(survey, !row->had_targets, UNLABELLED, line);
    remark_if(survey, row->spells_special, SPELLS_SPECIAL, line);
    remark_if(survey, row->empty_response, EMPTY_RESPONSE, line);
    remark_if(survey, row->kind != survey->first_kind, OTHER_KIND, line);
}

/* The index is the one thing that grows with the file, so running out is no crash. */
static int make_room(struct dataset *dataset, struct error *error)
{
    size_t count = (size_t)dataset->summary.samples;
    if (count == MAX_SAMPLES)
        return error_set(error, "over the limit of %d samples", MAX_SAMPLES);
    if (count % ENTRIES_AT_ONCE)
        return 0;
    struct entry *entries =
        reallocarray(dataset->entries, count + ENTRIES_AT_ONCE, sizeof *entries);
    if (!entries)
        return error_set(error, "not enough memory for an index of over %zu samples", count);
    dataset->entries = entries;
    return 0;
}

static int index_row(struct dataset *dataset, const struct scanned_row *scanned,
                     struct error *error)
{
    const struct row *row = &scanned->row;
    struct dataset_summary *summary = &dataset->summary;
    struct sample_size size = scanned->size;
    struct entry entry = {row->offset, (uint32_t)row->length, scanned->hash, size};
    if (make_room(dataset, error) < 0)
        return -1;
    if (dataset->kept_count == summary->samples) {
        if (dataset->kept.length + row->length <= KEPT_BYTES) {
            entry.offset = (int64_t)dataset->kept.length;
            buffer_add(&dataset->kept, row->text, row->length);
            dataset->kept_count++;
        } else if (lseek(dataset->fd, 0, SEEK_CUR) < 0) {
            return error_set(error, "data of over %d MiB must be a file, not a pipe",
                             KEPT_BYTES >> 20);
        }
    }
    dataset->entries[summary->samples++] = entry;
    summary->tokens += size.tokens;
    summary->targets += size.targets;
    summary->longest = size.tokens > summary->longest ? size.tokens : summary->longest;
    return 0;
}

static int add_row(void *context, const struct scanned_row *row, struct error *error)
{
    struct survey *survey = context;
    survey_row(survey, row);
    if (!row->size.targets)
        return 0;
    size_t bytes = (size_t)row->size.tokens * sizeof(int32_t);
    fingerprint_add(&survey->printer, row->ids, bytes);
    fingerprint_add(&survey->printer, row->labels + 1, bytes - sizeof(int32_t));
    return index_row(survey->dataset, row, error);
}

static void write_notes(struct dataset *dataset, const struct survey *survey)
{
    int32_t limit = dataset->options.seq_len;
    char *texts[REMARKS] = {
        [CUT] = xasprintf("cut to %d tokens (--seq-len; the longest row has %zu)", limit,
                          survey->longest_uncut),
        [CUT_AWAY] = xasprintf("left out, having no response within %d tokens (--seq-len)", limit),
        [UNLABELLED] = xstrdup("left out, having nothing to learn"),
        [SPELLS_SPECIAL] = xstrdup("with a special token spelled out, which stays plain text "
                                   "(for data that is already formatted, use --chat-format raw)"),
        [EMPTY_RESPONSE] = xstrdup("with an empty response"),
        [OTHER_KIND] = xasprintf("of another kind than the first row (%s)", survey->first_kind),
    };
    for (int i = 0; i < REMARKS; i++) {
        if (survey->remarks[i].rows)
            strv_take(&dataset->notes,
                      xasprintf("%s: %" PRId64 " of %" PRId64 " rows %s, first on line %" PRId64,
                                dataset->path, survey->remarks[i].rows, survey->rows, texts[i],
                                survey->remarks[i].first_line));
        free(texts[i]);
    }
}

static int load(struct dataset *dataset, struct error *error)
{
    if (!dataset->options.prompt_field != !dataset->options.response_field)
        return error_set(error, "--prompt-field and --response-field go together");
    dataset->fd = open(dataset->path, O_RDONLY | O_CLOEXEC);
    if (dataset->fd < 0)
        return error_errno(error, "cannot open %s", dataset->path);
    struct survey survey = {.dataset = dataset};
    fingerprint_start(&survey.printer);
    struct row_reader reader = {.fd = dataset->fd, .path = dataset->path};
    int result = row_scan(&reader, dataset->chat, &dataset->options, add_row, &survey, error);
    row_reader_free(&reader);
    dataset->summary.fingerprint = fingerprint_finish(&survey.printer);
    if (result < 0)
        return -1;
    if (!survey.rows)
        return error_set(error, "%s has no rows", dataset->path);
    write_notes(dataset, &survey);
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
    free(dataset->path);
    strv_free(&dataset->notes);
    free(dataset->entries);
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
    return dataset->entries[sample].size;
}

static const char *text_of(struct dataset *dataset, int64_t sample, struct error *error)
{
    const struct entry *entry = &dataset->entries[sample];
    if (sample < dataset->kept_count)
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
    const struct entry *entry = &dataset->entries[sample];
    const char *text = text_of(dataset, sample, error), *kind;
    if (!text)
        return -1;
    struct row row = {.text = text, .length = entry->length};
    if (row_encode(&row, dataset->chat, &dataset->options, &dataset->sample, &kind, error) < 0)
        return error_prefix(error, "%s", dataset->path);
    size_t count = (size_t)entry->size.tokens;
    memcpy(tokens, dataset->sample.tokens.ids, count * sizeof *tokens);
    memcpy(targets, sample_labels(&dataset->sample) + 1, (count - 1) * sizeof *targets);
    targets[count - 1] = NO_TARGET;
    return 0;
}
