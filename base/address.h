/* Numeric IP addresses and TCP sockets. No names are looked up here, so a static program can use
 * it. Sockets are non-blocking and close-on-exec, and failures leave errno set. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

/* IPv4 is held as ::ffff:a.b.c.d, so addresses compare as bytes. */
struct address {
    uint8_t bytes[16];
};

struct address_text {
    char text[INET6_ADDRSTRLEN];
};

#define ADDRESS_LOOPBACK ((struct address){{[10] = 0xff, 0xff, 127, 0, 0, 1}})
#define ADDRESS_ANY ((struct address){{0}})

bool address_parse(const char *text, struct address *address);
struct address_text address_format(struct address address);
/* False for families other than IPv4 and IPv6. `port` may be NULL. */
bool address_from_sockaddr(const struct sockaddr *from, struct address *address, int *port);
bool address_equal(struct address a, struct address b);
/* For qsort and bsearch, over addresses or structures that begin with one. */
int address_compare(const void *a, const void *b);
bool address_is_ipv4(struct address address);
bool address_is_loopback(struct address address);
bool address_is_link_local(struct address address);
/* Not routed on the internet: loopback, link-local, RFC 1918, RFC 6598 and unique local. */
bool address_is_private(struct address address);
/* `prefix_bits` counts over all 128 bits, so an IPv4 /24 is 120. */
bool address_same_network(struct address a, struct address b, int prefix_bits);

/* ADDRESS_ANY takes both families. Port 0 picks a free one. */
int socket_listen(struct address address, int port);
int socket_accept(int listener, struct address *peer);
/* Starts connecting. When the socket is writable, socket_error tells how that went. */
int socket_connect(struct address address, int port);
int socket_error(int fd);
int socket_local_address(int fd, struct address *address, int *port);
/* A port that nothing listens on just now, for another process to take. */
int socket_free_port(struct address address);
