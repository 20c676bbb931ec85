/* This node's GPUs, as nvidia-smi lists them. */
#pragma once

#include <stdbool.h>

#include "base/strv.h"
#include "launcher/os/capture.h"

#define GPUS_LOST_MESSAGE "Unable to determine the device handle"

enum { GPU_LIMIT = 1024 };

struct gpu {
    int index;   /* nvidia-smi's, which follows the PCI bus */
    bool is_mig; /* an instance, with its GPU's index and bus; -1 and "" if that is not known */
    char uuid[96];
    char bus_id[32];
    char model[96];
};

struct gpu_list {
    struct gpu *items;
    size_t count;
    char driver[32];
    bool has_nvswitch;
    bool has_mig;      /* a GPU of the node is in MIG mode, whether it is visible or not */
    char problem[256]; /* why the list is unknown: nvidia-smi failed or hung; else empty */
};

/* The receiver owns the list. With no nvidia-smi it is empty, and that is no problem. */
typedef void gpus_cb(void *context, struct gpu_list list);

/* Looks for nvidia-smi on `env`'s PATH. The callback runs once, perhaps inside this call.
 * A hung nvidia-smi is given up after 15 s, or after `env`'s DDLAUNCH_GPU_TIMEOUT. */
void gpus_query(struct children *children, const struct strv *env, gpus_cb *callback,
                void *context);
/* What a finished nvidia-smi said, in answer to the query. MIG GPUs are not yet split. */
struct gpu_list gpus_parse(const struct capture_result *result);
/* Keeps the GPUs that this CUDA_VISIBLE_DEVICES shows, in its order. NULL shows all. */
void gpus_keep_visible(struct gpu_list *list, const char *visible);
/* As the driver writes it in messages and in /proc: with fewer zeros in front than `bus_id` has. */
const char *gpus_short_bus_id(const struct gpu *gpu);
/* Adds those files in /dev that exist, and that CUDA needs for the list's whole GPUs. */
void gpus_list_devices(const struct gpu_list *list, struct strv *paths);
/* For CUDA_VISIBLE_DEVICES. The caller frees it. */
char *gpus_join_uuids(const struct gpu_list *list);
/* As in "8 x NVIDIA H100, driver 535.183.01, NVSwitch". The caller frees it. */
char *gpus_describe(const struct gpu_list *list);
void gpus_free(struct gpu_list *list);
