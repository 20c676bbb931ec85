#include "base/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

#include "base/alloc.h"
#include "base/file.h"

enum { IPV4_AT = 12, IPV4_PREFIX_BITS = 96 };

#define IPV4(a, b) ((struct address){{[10] = 0xff, 0xff, a, b}})

union any_sockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

bool address_parse(const char *text, struct address *address)
{
    *address = IPV4(0, 0);
    return inet_pton(AF_INET, text, address->bytes + IPV4_AT) == 1 ||
           inet_pton(AF_INET6, text, address->bytes) == 1;
}

struct address_text address_format(struct address address)
{
    struct address_text result;
    if (address_is_ipv4(address))
        inet_ntop(AF_INET, address.bytes + IPV4_AT, result.text, sizeof result.text);
    else
        inet_ntop(AF_INET6, address.bytes, result.text, sizeof result.text);
    return result;
}

bool address_from_sockaddr(const struct sockaddr *from, struct address *address, int *port)
{
    const struct sockaddr_in *v4 = (const void *)from;
    const struct sockaddr_in6 *v6 = (const void *)from;
    *address = IPV4(0, 0);
    if (from->sa_family == AF_INET)
        memcpy(address->bytes + IPV4_AT, &v4->sin_addr, sizeof v4->sin_addr);
    else if (from->sa_family == AF_INET6)
        memcpy(address->bytes, &v6->sin6_addr, sizeof v6->sin6_addr);
    else
        return false;
    if (port)
        *port = ntohs(from->sa_family == AF_INET ? v4->sin_port : v6->sin6_port);
    return true;
}

bool address_equal(struct address a, struct address b)
{
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

bool address_same_network(struct address a, struct address b, int prefix_bits)
{
    int whole = prefix_bits / 8, rest = prefix_bits % 8;
    return memcmp(a.bytes, b.bytes, (size_t)whole) == 0 &&
           (rest == 0 || (a.bytes[whole] ^ b.bytes[whole]) >> (8 - rest) == 0);
}

int address_compare(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct address));
}

bool address_is_ipv4(struct address address)
{
    return address_same_network(address, IPV4(0, 0), IPV4_PREFIX_BITS);
}

bool address_is_loopback(struct address address)
{
    return address_same_network(address, IPV4(127, 0), IPV4_PREFIX_BITS + 8) ||
           address_equal(address, (struct address){{[15] = 1}});
}

bool address_is_link_local(struct address address)
{
    return address_same_network(address, IPV4(169, 254), IPV4_PREFIX_BITS + 16) ||
           address_same_network(address, (struct address){{0xfe, 0x80}}, 10);
}

bool address_is_private(struct address address)
{
    return address_is_loopback(address) || address_is_link_local(address) ||
           address_same_network(address, IPV4(10, 0), IPV4_PREFIX_BITS + 8) ||
           address_same_network(address, IPV4(172, 16), IPV4_PREFIX_BITS + 12) ||
           address_same_network(address, IPV4(192, 168), IPV4_PREFIX_BITS + 16) ||
           address_same_network(address, IPV4(100, 64), IPV4_PREFIX_BITS + 10) ||
           address_same_network(address, (struct address){{0xfc}}, 7);
}

static socklen_t to_sockaddr(struct address address, int port, union any_sockaddr *to)
{
    if (address_is_ipv4(address)) {
        to->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
        memcpy(&to->v4.sin_addr, address.bytes + IPV4_AT, sizeof to->v4.sin_addr);
        return sizeof to->v4;
    }
    to->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)};
    memcpy(&to->v6.sin6_addr, address.bytes, sizeof address.bytes);
    return sizeof to->v6;
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Accepted sockets inherit TCP_NODELAY from their listener. */
static int open_socket(int family)
{
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return fd;
}

int socket_listen(struct address address, int port)
{
    union any_sockaddr where;
    socklen_t length = to_sockaddr(address, port, &where);
    int fd = open_socket(where.any.sa_family);
    if (fd < 0 && errno == EAFNOSUPPORT && address_equal(address, ADDRESS_ANY))
        return socket_listen(IPV4(0, 0), port);
    if (fd < 0)
        return -1;
    if (port)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (where.any.sa_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, &where.any, length) < 0 || listen(fd, 65535) < 0)
        file_close(&fd);
    return fd;
}

int socket_accept(int listener, struct address *peer)
{
    union any_sockaddr from = {0};
    socklen_t length = sizeof from;
    int fd = accept4(listener, &from.any, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0)
        address_from_sockaddr(&from.any, peer, NULL);
    return fd;
}

int socket_connect(struct address address, int port)
{
    union any_sockaddr to;
    socklen_t length = to_sockaddr(address, port, &to);
    int fd = open_socket(to.any.sa_family);
    if (fd >= 0 && connect(fd, &to.any, length) < 0 && errno != EINPROGRESS)
        file_close(&fd);
    return fd;
}

int socket_error(int fd)
{
    int cause = 0;
    socklen_t length = sizeof cause;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &length) < 0 ? errno : cause;
}

int socket_local_address(int fd, struct address *address, int *port)
{
    union any_sockaddr local = {0};
    socklen_t length = sizeof local;
    if (getsockname(fd, &local.any, &length) < 0)
        return -1;
    address_from_sockaddr(&local.any, address, port);
    return 0;
}

int socket_free_port(struct address address)
{
    int port = -1, fd = socket_listen(address, 0);
    if (fd >= 0)
        socket_local_address(fd, &address, &port);
    file_close(&fd);
    return port;
}
