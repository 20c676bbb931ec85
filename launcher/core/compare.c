#include "launcher/core/compare.h"

#include <stdlib.h>

#include "hostfiles/hostlist.h"

enum { VERSIONS_SHOWN = 4 };

char *compare_scripts(const struct node_info *const *nodes, int count)
{
    struct token versions[VERSIONS_SHOWN];
    struct strv holders[VERSIONS_SHOWN] = {0};
    int version_count = 0;
    for (int node = 0; node < count; node++) {
        if (token_equal(nodes[node]->script, (struct token){0}))
            continue;
        int version = 0;
        while (version < version_count && !token_equal(versions[version], nodes[node]->script))
            version++;
        if (version == VERSIONS_SHOWN)
            continue;
        if (version == version_count)
            versions[version_count++] = nodes[node]->script;
        strv_add(&holders[version], nodes[node]->name);
    }
    struct buffer text = {0};
    for (int version = 0; version < version_count; version++) {
        char *names = hostlist_fold(&holders[version]);
        buffer_printf(&text, "%s on %s",
                      version ? ", another" : "the script differs between nodes: one version is",
                      names);
        free(names);
        strv_free(&holders[version]);
    }
    if (version_count < 2)
        buffer_free(&text);
    return text.data;
}

struct mixture compare_hardware(const struct node_info *const *nodes, int count)
{
    int gpu_nodes = 0, nvswitch_nodes = 0, rdma_nodes = 0;
    for (int node = 0; node < count; node++) {
        gpu_nodes += nodes[node]->has_gpus;
        nvswitch_nodes += nodes[node]->has_gpus && nodes[node]->has_nvswitch;
        rdma_nodes += nodes[node]->has_gpus && nodes[node]->has_rdma;
    }
    return (struct mixture){.has_nvswitch = nvswitch_nodes && nvswitch_nodes != gpu_nodes,
                            .has_rdma = rdma_nodes && rdma_nodes != gpu_nodes};
}

static char *fold_owners(const struct node_info *const *nodes, int count, bool of_nvswitch)
{
    struct strv names = {0};
    for (int node = 0; node < count; node++)
        if (of_nvswitch ? nodes[node]->has_nvswitch : nodes[node]->has_rdma)
            strv_add(&names, nodes[node]->name);
    char *folded = hostlist_fold(&names);
    strv_free(&names);
    return folded;
}

void compare_explain(const struct node_info *const *nodes, int count, struct mixture mixture,
                     struct strv *lines)
{
    if (mixture.has_nvswitch) {
        char *names = fold_owners(nodes, count, true);
        strv_take(lines, xasprintf("NVSwitch is only on %s, and NCCL can fail on such a mix: "
                                   "NCCL_NVLS_ENABLE=0 there, unless you set it",
                                   names));
        free(names);
    }
    if (mixture.has_rdma) {
        char *names = fold_owners(nodes, count, false);
        strv_take(lines, xasprintf("RDMA is only on %s, so the job uses sockets: "
                                   "NCCL_IB_DISABLE=1 on all nodes, unless you set it",
                                   names));
        free(names);
    }
}
