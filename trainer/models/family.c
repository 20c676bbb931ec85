#include "trainer/models/family.h"

#include "trainer/data/json_fields.h"
#include "trainer/data/model_folder.h"
#include "trainer/models/llama_family.h"

const struct family *family_of(const char *folder, struct error *error)
{
    json_t *config = model_folder_json(folder, "config.json", error);
    if (!config)
        return NULL;
    const struct family *family = field_is(config, "model_type", "llama") ? &llama_family : NULL;
    if (!family)
        error_write(error, "%s/config.json: model_type '%s' is not supported, only 'llama'", folder,
                    field_text(config, "model_type"));
    json_decref(config);
    return family;
}
