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
#include <xxhash.h>

#include "base/file.h"
#include "base/strv.h"
#include "trainer/data/row.h"
#include "trainer/data/row_reader.h"

enum { KEPT_BYTES = 64 << 20 };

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

    struct buffer entries;
    struct buffer kept;
    int64_t kept_count;
    struct buffer text;
    struct sample sample;
};

/* What opening finds out on its way. */
struct survey {
    int64_t rows;
    size_t longest_uncut;
    const char *first_kind;
    struct {
        int64_t rows, first_line;
    } remarks[REMARKS];
    struct fingerprinter printer;
};

static uint32_t hash_text(const char *text, size_t length)
{
    return (uint32_t)XXH3_64bits(text, length);
}

/* The first token is never predicted. */
static struct sample_size measure(const struct sample *sample, size_t limit)
{
    size_t count = sample->tokens.count < limit ? sample->tokens.count : limit;
    struct sample_size size = {.tokens = (int32_t)count};
    const int32_t *labels = sample_labels(sample);
    for (size_t i = 1; i < count; i++)
        size.targets += labels[i] != NO_TARGET;
    return size;
}

static void remark_if(struct survey *survey, bool applies, enum remark remark, int64_t line)
{
    if (applies && survey->remarks[remark].rows++ == 0)
        survey->remarks[remark].first_line = line;
}

static void survey_row(struct survey *survey, const struct sample *sample, struct sample_size size,
                       const char *kind, int64_t line)
{
    bool is_cut = (size_t)size.tokens < sample->tokens.count;
    bool had_targets = size.targets || measure(sample, SIZE_MAX).targets;
    if (survey->rows++ == 0)
        survey->first_kind = kind;
    if (sample->tokens.count > survey->longest_uncut)
        survey->longest_uncut = sample->tokens.count;
    remark_if(survey, is_cut && size.targets, CUT, line);
    remark_if(survey, had_targets && !size.targets, CUT_AWAY, line);
    remark_if(survey, !had_targets, UNLABELLED, line);
    remark_if(survey, sample->spells_special, SPELLS_SPECIAL, line);
    remark_if(survey, sample->empty_response, EMPTY_RESPONSE, line);
    remark_if(survey, kind != survey->first_kind, OTHER_KIND, line);
}

static int check_ids(const struct dataset *dataset, int32_t count, struct error *error)
{
    const int32_t *ids = dataset->sample.tokens.ids;
    for (int32_t i = 0; i < count; i++)
        if (ids[i] >= dataset->options.vocab_size)
            return error_set(error, "the tokenizer gives the id %d, but the model has %d tokens",
                             ids[i], dataset->options.vocab_size);
    return 0;
}

static int index_row(struct dataset *dataset, const struct row *row, struct sample_size size,
                     struct error *error)
{
    struct dataset_summary *summary = &dataset->summary;
    struct entry entry = {row->offset, (uint32_t)row->length, hash_text(row->text, row->length),
                          size};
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
    buffer_add(&dataset->entries, &entry, sizeof entry);
    summary->samples++;
    summary->tokens += size.tokens;
    summary->targets += size.targets;
    summary->longest = size.tokens > summary->longest ? size.tokens : summary->longest;
    return 0;
}

static int add_row(struct dataset *dataset, const struct row *row, struct survey *survey,
                   struct error *error)
{
    struct sample *sample = &dataset->sample;
    const char *kind;
    if (row_encode(row->value, dataset->chat, &dataset->options, sample, &kind, error) < 0)
        return -1;
    struct sample_size size = measure(sample, (size_t)dataset->options.seq_len);
    survey_row(survey, sample, size, kind, row->line);
    if (!size.targets)
        return 0;
    size_t bytes = (size_t)size.tokens * sizeof(int32_t);
    fingerprint_add(&survey->printer, sample->tokens.ids, bytes);
    fingerprint_add(&survey->printer, sample_labels(sample) + 1, bytes - sizeof(int32_t));
    return check_ids(dataset, size.tokens, error) < 0 ? -1 : index_row(dataset, row, size, error);
}

static int add_rows(struct dataset *dataset, struct survey *survey, struct error *error)
{
    struct row_reader reader = {.fd = dataset->fd, .path = dataset->path};
    struct row row;
    int result;
    while ((result = row_reader_next(&reader, &row, error)) > 0) {
        result = add_row(dataset, &row, survey, error);
        json_decref(row.value);
        if (result < 0) {
            error_write_prefix(error, "%s:%" PRId64, dataset->path, row.line);
            break;
        }
    }
    row_reader_free(&reader);
    return result;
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
    struct survey survey = {0};
    fingerprint_start(&survey.printer);
    int result = add_rows(dataset, &survey, error);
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
    buffer_free(&dataset->entries);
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

static const struct entry *entry_of(const struct dataset *dataset, int64_t sample)
{
    return (const struct entry *)dataset->entries.data + sample;
}

struct sample_size dataset_sample_size(const struct dataset *dataset, int64_t sample)
{
    return entry_of(dataset, sample)->size;
}

static const char *text_of(struct dataset *dataset, int64_t sample, struct error *error)
{
    const struct entry *entry = entry_of(dataset, sample);
    if (sample < dataset->kept_count)
        return dataset->kept.data + entry->offset;
    char *text = buffer_reserve(&dataset->text, entry->length);
    ssize_t got = TEMP_FAILURE_RETRY(pread(dataset->fd, text, entry->length, entry->offset));
    if (got < 0)
        error_write_errno(error, "cannot read %s", dataset->path);
    else if (got != (ssize_t)entry->length || hash_text(text, entry->length) != entry->hash)
        error_write(error, "%s was changed during the run", dataset->path);
    else
        return text;
    return NULL;
}

int dataset_read(struct dataset *dataset, int64_t sample, int32_t *tokens, int32_t *targets,
                 struct error *error)
{
    const struct entry *entry = entry_of(dataset, sample);
    const char *text = text_of(dataset, sample, error), *kind;
    if (!text)
        return -1;
    json_t *row = row_parse(text, entry->length);
    int result = row_encode(row, dataset->chat, &dataset->options, &dataset->sample, &kind, error);
    json_decref(row);
    if (result < 0)
        return error_prefix(error, "%s", dataset->path);
    size_t count = (size_t)entry->size.tokens;
    memcpy(tokens, dataset->sample.tokens.ids, count * sizeof *tokens);
    memcpy(targets, sample_labels(&dataset->sample) + 1, (count - 1) * sizeof *targets);
    targets[count - 1] = NO_TARGET;
    return 0;
}
