#include "trainer/models/family.h"

#include "trainer/data/json_fields.h"
#include "trainer/data/model_folder.h"
#include "trainer/models/llama_family.h"
#include "trainer/models/wan_family.h"

const struct family *family_of(const char *folder, struct error *error)
{
    if (wan_folder_is_diffusers(folder))
        return &wan_family;
    json_t *config = model_folder_json(folder, "config.json", error);
    if (!config)
        return NULL;
    const struct family *family = field_is(config, "model_type", "llama") ? &llama_family : NULL;
    if (field_is(config, "_class_name", "WanModel"))
        error_write(error,
                    "%s is Wan in its original form: use the model whose name ends in -Diffusers",
                    folder);
    else if (!family)
        error_write(error,
                    "%s/config.json: model_type '%s' is not supported, only 'llama' and Wan 2.1",
                    folder, field_text(config, "model_type"));
    json_decref(config);
    return family;
}

int family_collect_loss(struct device *device, double *sum, double *loss, struct error *error)
{
    double host;
    if (device->ops->download(device, &host, sum, sizeof host, error) < 0)
        return -1;
    device->ops->zero(device, sum, sizeof host);
    *loss += host;
    return 0;
}
