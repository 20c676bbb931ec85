#include "launcher/node/topology.h"

#include <stdlib.h>

#include "base/file.h"

#ifdef STATIC_AGENT
#include "launcher/node/udev_stubs.h"
/* The linker passes our archive before hwloc's asks for the stubs, so ask for them here. */
static void *(*const link_stubs)(void)__attribute__((used)) = udev_new;
#endif

#define PLUGINS_VARIABLE "HWLOC_PLUGINS_PATH"

/* hwloc's plugins would load GPU and display libraries, which a static program cannot do and which
 * can hang on a sick driver. The variable is put back, since ranks inherit it. */
static int init_without_plugins(hwloc_topology_t *topology)
{
    const char *inherited = getenv(PLUGINS_VARIABLE);
    char *saved = inherited ? xstrdup(inherited) : NULL;
    setenv(PLUGINS_VARIABLE, "", 1);
    int result = hwloc_topology_init(topology);
    if (saved)
        setenv(PLUGINS_VARIABLE, saved, 1);
    else
        unsetenv(PLUGINS_VARIABLE);
    free(saved);
    return result;
}

static hwloc_topology_t load(void)
{
    static const hwloc_obj_type_t needed[] = {HWLOC_OBJ_PACKAGE, HWLOC_OBJ_L3CACHE, HWLOC_OBJ_CORE};
    hwloc_topology_t topology;
    if (init_without_plugins(&topology) < 0)
        return NULL;
    hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        hwloc_topology_set_type_filter(topology, needed[i], HWLOC_TYPE_FILTER_KEEP_ALL);
    /* That component moves to every CPU in turn, to ask what Linux has already told. */
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    /* The cpuset is read for each plan instead, as it can change. */
    unsigned long flags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED;
#if HWLOC_API_VERSION >= 0x00020800
    flags |= HWLOC_TOPOLOGY_FLAG_NO_DISTANCES | HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS |
             HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#endif
    hwloc_topology_set_flags(topology, flags);
    if (hwloc_topology_load(topology) == 0)
        return topology;
    hwloc_topology_destroy(topology);
    return NULL;
}

hwloc_topology_t topology_get(void)
{
    static hwloc_topology_t topology;
    if (!topology)
        topology = load();
    return topology;
}

/* One small file, where hwloc would walk every device on the bus. */
int topology_pci_numa_node(const char *bus_id)
{
    /* nvidia-smi writes 00000000:3B:00.0, and Linux 0000:3b:00.0. */
    unsigned long parts[4];
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        char *end;
        parts[i] = strtoul(bus_id, &end, 16);
        if (end == bus_id)
            return -1;
        bus_id = end + (*end != '\0');
    }
    const char *root = getenv("HWLOC_FSROOT");
    char *path = xasprintf("%s/sys/bus/pci/devices/%04lx:%02lx:%02lx.%lx/numa_node",
                           root ? root : "", parts[0], parts[1], parts[2], parts[3]);
    struct buffer text = {0};
    struct error ignored;
    int node = file_read(path, 32, &text, &ignored) < 0 ? -1 : (int)strtol(text.data, NULL, 10);
    buffer_free(&text);
    free(path);
    return node;
}
