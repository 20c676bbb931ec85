#include "trainer/models/wan_adapter.h"

#include <stdlib.h>

#include "base/strv.h"
#include "trainer/data/json_fields.h"
#include "trainer/data/json_parse.h"
#include "trainer/models/peft.h"
#include "trainer/models/wan.h"

enum { KIND_A, KIND_B, KIND_ALPHA, KINDS };

/* How a file spells its tensors. We write the first. */
static const struct form {
    const char *prefix;
    bool original; /* has Wan's own names */
    char dot;      /* between the words of a module's name */
    const char *kinds[KINDS];
} forms[] = {
    {"diffusion_model", true, '.', {"lora_A.weight", "lora_B.weight", "alpha"}},
    {"diffusion_model", true, '.', {"lora_down.weight", "lora_up.weight", "alpha"}},
    {"lora_unet", true, '_', {"lora_down.weight", "lora_up.weight", "alpha"}},
    {"transformer", false, '.', {"lora_A.weight", "lora_B.weight", "alpha"}},
};

struct module {
    int layer;
    const struct wan_projection *projection;
};

struct adapter_file {
    struct weights weights;
    const struct form *form;
    struct module first; /* tells the rank and alpha of all */
    struct strv targets;
    struct arena names;
};

static struct module module_of(const struct adapter_tensor *tensor)
{
    char *rest;
    struct module module = {(int)strtol(strchr(tensor->module, '.') + 1, &rest, 10),
                            wan_projections};
    while (strcmp(module.projection->name, rest + 1) != 0)
        module.projection++;
    return module;
}

static const char *tensor_name(struct arena *arena, const struct form *form, struct module module,
                               int kind)
{
    char *name =
        arena_printf(arena, "%s.blocks.%d.%s", form->prefix, module.layer,
                     form->original ? module.projection->original : module.projection->name);
    for (char *next = name; (next = strchr(next, '.'));)
        *next++ = form->dot;
    return arena_printf(arena, "%s.%s", name, form->kinds[kind]);
}

static const struct stored_tensor *find(struct adapter_file *file, struct module module, int kind)
{
    return safetensors_find(file->weights.file,
                            tensor_name(&file->names, file->form, module, kind));
}

/* The first layer tells the form and the targets. */
static int survey(struct adapter_file *file, struct error *error)
{
    for (file->form = forms; file->form < forms + COUNT_OF(forms); file->form++) {
        for (int i = 0; i < WAN_PROJECTIONS; i++) {
            struct module module = {0, &wan_projections[i]};
            if (find(file, module, KIND_A)) {
                file->first = file->targets.count ? file->first : module;
                strv_add(&file->targets, module.projection->name);
            }
        }
        if (file->targets.count)
            return 0;
    }
    return error_set(error, "it holds no LoRA for a Wan's first block");
}

/* Close it even after a failure. */
static int open_file(struct adapter_file *file, const char *path, struct error *error)
{
    *file = (struct adapter_file){0};
    if (!text_ends_with(path, ".safetensors"))
        path = arena_printf(&file->names, "%s/" WAN_ADAPTER_FILE, path);
    if (weights_adopt(&file->weights, safetensors_open(path, error)) < 0)
        return -1;
    return survey(file, error);
}

static void close_file(struct adapter_file *file)
{
    weights_close(&file->weights);
    strv_free(&file->targets);
    arena_free(&file->names);
}

/* Leaves `*alpha` alone if the module has none. diffusers' form has no such tensors. */
static int take_alpha(struct adapter_file *file, struct module module, double *alpha,
                      struct error *error)
{
    const struct stored_tensor *tensor = find(file, module, KIND_ALPHA);
    struct host_array stored;
    if (!tensor || !file->form->original)
        return 0;
    if (weights_take(&file->weights, tensor->name, 0, tensor->dims > 0, &stored, error) < 0)
        return -1;
    *alpha = element_get(stored.data, stored.type, 0);
    if (*alpha > 0 && *alpha <= MAX_ALPHA)
        return 0;
    return error_set(error, "%s must be above 0 and at most %d", tensor->name, MAX_ALPHA);
}

/* diffusers keeps a LoraConfig in the metadata, with a prefix on its keys. finetrainers keeps one
 * without. */
static int read_metadata(const struct adapter_file *file, struct lora *lora, struct error *error)
{
    static const char prefix[] = "transformer.";
    const char *text = safetensors_metadata(file->weights.file, "lora_adapter_metadata"), *key;
    if (!text && !(text = safetensors_metadata(file->weights.file, "lora_config")))
        return 0;
    struct json_outcome outcome;
    json_t *stored = json_parse(text, strlen(text), 0, &outcome), *config = json_object(), *value;
    json_object_foreach (stored, key, value)
        json_object_set(config, key + (text_starts_with(key, prefix) ? strlen(prefix) : 0), value);
    int result = peft_parse_config(config, lora, error);
    json_decref(config);
    json_decref(stored);
    return result < 0 ? error_prefix(error, "its metadata") : 0;
}

static int read_scale(struct adapter_file *file, struct lora *lora, struct error *error)
{
    const struct stored_tensor *a = find(file, file->first, KIND_A);
    if (a->dims != 2 || a->shape[0] < 1 || a->shape[0] > MAX_RANK)
        return error_set(error, "%s must be a matrix of 1 to %d rows", a->name, MAX_RANK);
    lora->alpha = lora->rank = (int)a->shape[0];
    return file->form->original ? take_alpha(file, file->first, &lora->alpha, error)
                                : read_metadata(file, lora, error);
}

int wan_adapter_read_lora(const char *path, struct arena *arena, struct lora *lora,
                          struct error *error)
{
    struct adapter_file file;
    bool usable = open_file(&file, path, error) == 0 && read_scale(&file, lora, error) == 0;
    char *targets = strv_join(&file.targets, ",");
    lora->targets = arena_strdup(arena, targets);
    free(targets);
    close_file(&file);
    return usable ? 0 : error_prefix(error, "the adapter %s", path);
}

static int take_tensor(struct adapter_file *file, const struct lora *lora,
                       const struct adapter_tensor *tensor, float *values, struct error *error)
{
    struct module module = module_of(tensor);
    const char *name =
        tensor_name(&file->names, file->form, module, tensor->is_b ? KIND_B : KIND_A);
    double alpha = file->form->original ? lora->rank : lora->alpha;
    if (peft_take_tensor(&file->weights, name, tensor, values, error) < 0 ||
        take_alpha(file, module, &alpha, error) < 0)
        return -1;
    return alpha == lora->alpha ? 0 : error_set(error, "%s has an alpha of its own", name);
}

int wan_adapter_read(const struct adapter *adapter, const char *path, float *values,
                     struct error *error)
{
    struct adapter_file file;
    int result = open_file(&file, path, error);
    for (size_t t = 0; result == 0 && t < adapter->tensor_count; t++)
        result = take_tensor(&file, &adapter->lora, &adapter->tensors[t], values, error);
    if (result == 0)
        result = weights_check_all_taken(&file.weights, NULL, error);
    close_file(&file);
    return result < 0 ? error_prefix(error, "the adapter %s does not fit", path) : 0;
}

int wan_adapter_write(const struct adapter *adapter, const char *folder, const float *values,
                      struct error *error)
{
    struct arena arena = {0};
    struct stored_tensor *stored = arena_array(&arena, 2 * adapter->tensor_count, sizeof *stored);
    const float alpha = (float)adapter->lora.alpha;
    size_t count = 0;
    for (size_t t = 0; t < adapter->tensor_count; t++) {
        const struct adapter_tensor *tensor = &adapter->tensors[t];
        struct module module = module_of(tensor);
        const char *name = tensor_name(&arena, forms, module, tensor->is_b ? KIND_B : KIND_A);
        stored[count++] = peft_stored_tensor(name, tensor, values);
        if (tensor->is_b)
            stored[count++] =
                (struct stored_tensor){.name = tensor_name(&arena, forms, module, KIND_ALPHA),
                                       .type = STORED_F32,
                                       .data = &alpha};
    }
    int result = safetensors_write(arena_printf(&arena, "%s/" WAN_ADAPTER_FILE, folder), stored,
                                   count, (const char *const[]){"format", "pt", NULL}, error);
    arena_free(&arena);
    return result;
}
