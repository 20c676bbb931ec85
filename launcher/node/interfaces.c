#include "launcher/node/interfaces.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/file.h"
#include "launcher/core/network.h"

enum { INFINIBAND_MBPS = 40000, SMALL_FILE_BYTES = 256 };

static const char LAST_RESORTS[] = "docker,br-,virbr,lxc,lxd,podman,cni,flannel,cali,cilium,kube,"
                                   "vmnet,vboxnet,tailscale,zt,wg,tun,tap,nebula,ppp";

static int speed_mbps(int fd, const char *name)
{
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (void *)&settings};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    /* An unknown speed is all ones, on which the header's own function overflows. */
    if (ioctl(fd, SIOCETHTOOL, &request) == 0 && settings.speed_hi <= INT16_MAX)
        return (int)ethtool_cmd_speed(&settings);
    return text_starts_with(name, "ib") ? INFINIBAND_MBPS : 0; /* older IPoIB does not say */
}

static int prefix_bits(const struct ifaddrs *entry)
{
    struct address mask;
    if (!entry->ifa_netmask || !address_from_sockaddr(entry->ifa_netmask, &mask, NULL))
        return 128;
    bool is_ipv4 = entry->ifa_netmask->sa_family == AF_INET;
    int bits = is_ipv4 ? 96 : 0;
    for (size_t i = (size_t)bits / 8; i < sizeof mask.bytes; i++)
        bits += __builtin_popcount(mask.bytes[i]);
    return bits;
}

static bool has_name(const struct node_info *info, const char *name)
{
    for (int i = 0; i < info->interface_count; i++)
        if (strcmp(info->interfaces[i].name, name) == 0)
            return true;
    return false;
}

/* The kernel lists IPv4 addresses first, and NCCL and Gloo take an interface's first. */
static void add_interface(struct node_info *info, struct arena *arena, int fd,
                          const struct ifaddrs *entry)
{
    struct address address;
    if (!entry->ifa_addr || !address_from_sockaddr(entry->ifa_addr, &address, NULL) ||
        !(entry->ifa_flags & IFF_RUNNING) || info->interface_count == INTERFACE_LIMIT ||
        (address_is_link_local(address) && !address_is_ipv4(address)))
        return;
    info->interfaces[info->interface_count] = (struct interface){
        .name = arena_strdup(arena, entry->ifa_name),
        .address = address,
        .prefix_bits = prefix_bits(entry),
        .speed_mbps = speed_mbps(fd, entry->ifa_name),
        .is_last_resort = entry->ifa_flags & IFF_POINTOPOINT || address_is_link_local(address) ||
                          network_nccl_selects(LAST_RESORTS, entry->ifa_name),
        .is_eligible = !has_name(info, entry->ifa_name),
    };
    info->interface_count++;
}

static struct token machine_token(void)
{
    struct buffer identity = {0};
    struct error unused;
    struct stat namespace;
    struct token token;
    if (file_read("/proc/sys/kernel/random/boot_id", SMALL_FILE_BYTES, &identity, &unused) == 0 &&
        stat("/proc/self/ns/net", &namespace) == 0) {
        buffer_add_u64(&identity, namespace.st_ino);
        crypto_generichash(token.bytes, sizeof token.bytes, (uint8_t *)identity.data,
                           identity.length, NULL, 0);
    } else {
        randombytes_buf(token.bytes, sizeof token.bytes);
    }
    buffer_free(&identity);
    return token;
}

static bool has_active_port(const char *device)
{
    bool is_active = false;
    for (int port = 1; port <= 2 && !is_active; port++) {
        struct buffer state = {0};
        struct error unused;
        char *path = xasprintf("/sys/class/infiniband/%s/ports/%d/state", device, port);
        file_read(path, SMALL_FILE_BYTES, &state, &unused);
        is_active = strstr(buffer_text(&state), ": ACTIVE") != NULL;
        buffer_free(&state);
        free(path);
    }
    return is_active;
}

static bool has_rdma(void)
{
    struct stat status; /* a container sees the host's /sys, but may lack the devices */
    DIR *devices = stat("/dev/infiniband", &status) == 0 ? opendir("/sys/class/infiniband") : NULL;
    bool found = false;
    for (const struct dirent *entry; devices && !found && (entry = readdir(devices));)
        found = has_active_port(entry->d_name);
    if (devices)
        closedir(devices);
    return found;
}

int interfaces_discover(struct node_info *info, struct arena *arena, struct error *error)
{
    struct ifaddrs *entries;
    if (getifaddrs(&entries) < 0)
        return error_errno(error, "cannot list the network interfaces");
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    info->interfaces = arena_array(arena, INTERFACE_LIMIT, sizeof *info->interfaces);
    info->interface_count = 0;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
        add_interface(info, arena, fd, entry);
    file_close(&fd);
    freeifaddrs(entries);
    info->machine = machine_token();
    info->has_rdma = has_rdma();
    return 0;
}

int interfaces_restrict(struct node_info *info, const char *setting, struct error *error)
{
    struct strv names = {0};
    bool selects_any = false;
    for (int i = 0; i < info->interface_count; i++)
        if (info->interfaces[i].is_eligible) {
            strv_add(&names, info->interfaces[i].name);
            selects_any |= network_nccl_selects(setting, info->interfaces[i].name);
        }
    for (int i = 0; i < info->interface_count && selects_any; i++)
        info->interfaces[i].is_eligible &= network_nccl_selects(setting, info->interfaces[i].name);
    char *list = strv_join(&names, ", ");
    if (!selects_any)
        error_write(error, "names none of the interfaces that are up (%s)", list);
    free(list);
    strv_free(&names);
    return selects_any ? 0 : -1;
}

bool interfaces_have(const struct node_info *info, struct address address)
{
    for (int i = 0; i < info->interface_count; i++)
        if (address_equal(info->interfaces[i].address, address))
            return true;
    return false;
}
