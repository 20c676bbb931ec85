#include "trainer/check/random_wan.h"

#include <stdlib.h>

#include "trainer/models/wan_family.h"

enum { KEY_CLIP = 3 };

static void make_clip(struct random_wan *self, struct clip_size size)
{
    const struct wan_config *config = &self->wan.config;
    size_t length = (size_t)wan_tokens(size) * WAN_PATCH_AREA * config->channels +
                    (size_t)size.text_rows * config->text_dim +
                    (size_t)size.image_rows * config->image_dim;
    self->values = xcalloc(length, sizeof *self->values);
    for (size_t i = 0; i < length; i++)
        self->values[i] = sqrtf(3) * (2 * random_unit(KEY_CLIP, i) - 1);
    struct host_array values = {self->values, ELEMENT_F32};
    self->clip = (struct clip){size, values, values, values, values, {0}};
}

int random_wan_open(struct random_wan *self, struct device *device, const struct wan_config *config,
                    struct lora lora, struct clip_size size, const volatile int *stop,
                    struct error *error)
{
    size.image_rows = config->image_dim ? size.image_rows : 0;
    *self = (struct random_wan){.wan = {.config = *config,
                                        .objective = wan_usual_objective,
                                        .device = device,
                                        .stop = stop,
                                        .image_rows = size.image_rows}};
    make_clip(self, size);
    size_t rows = (size_t)(config->layers + 1) * (10 * config->dim + 2 * config->ffn);
    if (random_weights_open(&self->weights, rows, config->dim, error) < 0)
        return -1;
    return wan_declare(&self->wan, lora, random_weights_source(&self->weights), error);
}

int random_wan_load(struct random_wan *self, const struct plan *plan, struct error *error)
{
    if (wan_load(&self->wan, plan, error) < 0)
        return -1;
    return random_weights_fill_adapter(&self->weights, &self->wan.adapter, error);
}

int random_wan_run(struct random_wan *self, int count, struct pass pass, double *loss,
                   struct error *error)
{
    for (int i = 0; i < count; i++)
        if (wan_run(&self->wan, &self->clip, (struct pass){pass.backward, random_at(pass.key, i)},
                    error) < 0)
            return -1;
    return family_collect_loss(self->wan.device, self->wan.loss, loss, error);
}

void random_wan_close(struct random_wan *self)
{
    wan_free(&self->wan);
    random_weights_close(&self->weights);
    free(self->values);
}
