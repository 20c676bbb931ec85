/* store_serve [LIMIT_BYTES]: serves a store on loopback until its input ends. Prints the port, then
 * each complaint. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/address.h"
#include "launcher/os/process.h"
#include "rendezvous/store_server.h"

static void on_complaint(void *context, const char *text)
{
    (void)context;
    puts(text);
}

static void on_connection(evutil_socket_t listener, short what, void *server)
{
    (void)what;
    struct address peer;
    for (int fd; (fd = socket_accept(listener, &peer)) >= 0;)
        store_server_adopt(server, fd);
}

static void on_input(evutil_socket_t fd, short what, void *base)
{
    (void)fd, (void)what;
    event_base_loopbreak(base);
}

int main(int argc, char **argv)
{
    process_init();
    struct address address;
    int port, listener = socket_listen(ADDRESS_LOOPBACK, 0);
    if (listener < 0 || socket_local_address(listener, &address, &port) < 0) {
        perror("store_serve");
        return 1;
    }
    setlinebuf(stdout);
    printf("%d\n", port);

    struct event_base *base = event_base_new();
    struct store_server *server = store_server_create(base, on_complaint, NULL);
    if (argc > 1)
        store_server_limit_memory(server, strtoull(argv[1], NULL, 10));
    struct event *accepting =
        event_new(base, listener, EV_READ | EV_PERSIST, on_connection, server);
    event_add(accepting, NULL);
    event_base_once(base, STDIN_FILENO, EV_READ, on_input, base, NULL);
    event_base_dispatch(base);

    event_free(accepting);
    store_server_destroy(server);
    event_base_free(base);
    return 0;
}
