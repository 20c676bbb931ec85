#include "launcher/agent/surroundings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"

enum { DOCKER_SHM_BYTES = 64 << 20, DOCKER_NETWORK_BITS = 96 + 12 };

/* One end of a virtual cable names the other as its link. */
static bool is_virtual_cable(const char *interface)
{
    struct buffer numbers[2] = {0};
    struct error unused;
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        char *path = xasprintf("/sys/class/net/%s/%s", interface, i ? "iflink" : "ifindex");
        file_read(path, 32, &numbers[i], &unused);
        free(path);
    }
    bool differ = strcmp(buffer_text(&numbers[0]), buffer_text(&numbers[1])) != 0;
    buffer_free(&numbers[0]);
    buffer_free(&numbers[1]);
    return differ;
}

/* Docker takes its bridges from 172.16/12. A Kubernetes pod has no /.dockerenv, and is routed. */
static const struct interface *find_lone_bridge(const struct node_info *info)
{
    const struct interface *bridge = NULL;
    struct address pool;
    address_parse("172.16.0.0", &pool);
    for (const struct interface *at = info->interfaces;
         at < info->interfaces + info->interface_count; at++) {
        if (address_is_loopback(at->address))
            continue;
        if (!address_same_network(at->address, pool, DOCKER_NETWORK_BITS) ||
            !is_virtual_cable(at->name))
            return NULL;
        bridge = at;
    }
    return access("/.dockerenv", F_OK) == 0 ? bridge : NULL;
}

void surroundings_check(const struct prepared *node)
{
    const struct job *job = node->job;
    const struct interface *bridge =
        job->policy.max_nodes > 1 ? find_lone_bridge(&node->info) : NULL;
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) == 0 && shm.f_blocks &&
        shm.f_blocks * shm.f_frsize <= DOCKER_SHM_BYTES)
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "WARNING: /dev/shm has only %d MB, too little for NCCL and for data loaders: "
                    "use `docker run --shm-size 16g`, or an emptyDir in memory under Kubernetes",
                    (int)(shm.f_blocks * shm.f_frsize >> 20));
    if (bridge)
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "WARNING: this container's only address, %s, is on a Docker bridge, which "
                    "other machines cannot reach: use `docker run --network host`",
                    address_format(bridge->address).text);
}
