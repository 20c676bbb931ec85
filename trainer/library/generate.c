#include "trainer/library/generate.h"

#include <stdlib.h>

#include "trainer/data/model_folder.h"
#include "trainer/job/devices.h"
#include "trainer/models/llama_family.h"

enum { PROMPT_CHUNK = 512 };

struct generator {
    struct ddlora *job;
    char *folder;
    struct arena arena;
    struct device *device;
    struct llama_model *model;
    struct tokens prompt;
    float *adapter, *logits;
};

static int open_model(struct generator *self, struct error *error)
{
    const struct options *options = &self->job->options;
    if (!(self->folder = model_folder_find(options->model, error)))
        return -1;
    const struct family *family = family_of(self->folder, error);
    if (family != &llama_family)
        return family ? error_set(error, "%s is not a language model", options->model) : -1;
    struct model_request request = {
        .folder = self->folder, .options = options, .stop = &self->job->stop};
    if ((options->adapter &&
         family->read_lora(options->adapter, &self->arena, &request.lora, error) < 0) ||
        !(request.device = self->device = device_open(self->job, options->precision, error)))
        return -1;
    self->model = (struct llama_model *)family->open(&request, error);
    return self->model ? 0 : -1;
}

static int read_prompt(struct generator *self, struct error *error)
{
    const struct options *options = &self->job->options;
    struct llama *llama = &self->model->llama;
    if (chat_prompt(self->model->chat, options->system, options->prompt, &self->prompt, error) < 0)
        return -1;
    int64_t length = (int64_t)self->prompt.count, limit = llama->config.max_positions;
    if (length == 0 || length >= limit)
        return error_set(error, "the prompt has %d tokens, and the model takes from 1 to %d",
                         (int)length, (int)limit - 1);
    for (int64_t i = 0; i < length; i++)
        if (self->prompt.ids[i] >= llama->config.vocabulary)
            return error_set(error, "the tokenizer gives the id %d, which the model lacks",
                             self->prompt.ids[i]);
    int64_t wanted = length + options->max_tokens;
    llama->cache_positions = (int)(wanted < limit ? wanted : limit);
    return 0;
}

static int load(struct generator *self, struct error *error)
{
    struct llama *llama = &self->model->llama;
    const char *folder = self->job->options.adapter;
    int rows = self->prompt.count < PROMPT_CHUNK ? (int)self->prompt.count : PROMPT_CHUNK;
    struct plan plan;
    if (!(self->adapter = adapter_host_vector(&llama->adapter, error)) ||
        (folder && llama_family.read_adapter(&self->model->model, folder, self->adapter, error)) ||
        llama_plan(llama, rows, job_threads(self->job), &plan, error) < 0 ||
        llama_load(llama, &plan, error) < 0)
        return -1;
    if (folder)
        adapter_upload(&llama->adapter, self->adapter);
    self->logits = xcalloc(llama->config.vocabulary, sizeof *self->logits);
    return 0;
}

static int32_t likeliest(const float *logits, int count)
{
    int32_t best = 0;
    for (int32_t id = 1; id < count; id++)
        best = logits[id] > logits[best] ? id : best;
    return best;
}

static int answer(struct generator *self, ddlora_text_fn *on_piece, void *context,
                  struct error *error)
{
    struct llama *llama = &self->model->llama;
    int past = 0;
    for (int left; (left = (int)self->prompt.count - past) > 0;) {
        int count = left < llama->plan.rows ? left : llama->plan.rows;
        if (llama_extend(llama, self->prompt.ids + past, count, past, self->logits, error) < 0)
            return -1;
        past += count;
    }
    for (;; past++) {
        int32_t id = likeliest(self->logits, llama->config.vocabulary);
        if (!isfinite(self->logits[id]))
            return error_set(error, "the model's output is not finite");
        if (chat_is_stop(self->model->chat, id))
            return 0;
        struct buffer piece = {0};
        tokenizer_decode(self->model->tokenizer, id, &piece);
        on_piece(context, buffer_text(&piece), piece.length);
        buffer_free(&piece);
        if (past + 1 == llama->cache_positions)
            return 0;
        if (llama_extend(llama, &id, 1, past, self->logits, error) < 0)
            return -1;
    }
}

int generate(struct ddlora *job, ddlora_text_fn *on_piece, void *context)
{
    struct generator self = {.job = job};
    struct error *error = &job->error;
    bool done = open_model(&self, error) == 0 && read_prompt(&self, error) == 0 &&
                load(&self, error) == 0 && answer(&self, on_piece, context, error) == 0;
    if (self.model)
        llama_family.close(&self.model->model);
    device_close(self.device);
    tokens_free(&self.prompt);
    arena_free(&self.arena);
    free(self.adapter);
    free(self.logits);
    free(self.folder);
    return done ? 0 : -1;
}
