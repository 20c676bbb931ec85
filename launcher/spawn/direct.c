#include "launcher/spawn/direct.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/spawn/known_hosts.h"
#include "launcher/spawn/pattern.h"
#include "launcher/spawn/relay.h"

enum { REPORT_FD = 3, SSH_FAILED = 255 };

struct identities {
    ssh_key *keys;
    size_t count;
    bool agent;
};

/* The process ends here, so nothing in this file is freed on the way out. */
_Noreturn static void PRINTF_LIKE(2, 3) give_up(enum direct_report report, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    dprintf(REPORT_FD, "%c", report);
    vdprintf(REPORT_FD, format, args);
    va_end(args);
    _exit(SSH_FAILED);
}

static int refuse_passphrase(const char *prompt, char *answer, size_t size, int echo, int verify,
                             void *context)
{
    (void)prompt, (void)echo, (void)verify, (void)context;
    memset(answer, 0, size);
    return -1;
}

/* ssh ignores a key that others can read, and so do we. */
static ssh_key load_key(const char *path)
{
    char *certificate = xasprintf("%s-cert.pub", path);
    if (access(certificate, F_OK) == 0)
        give_up(DIRECT_HAND_OVER, "the certificate %s", certificate);
    free(certificate);
    struct stat status;
    ssh_key key = NULL;
    if (stat(path, &status) == 0 && !(status.st_uid == getuid() && (status.st_mode & 077)))
        ssh_pki_import_privkey_file(path, NULL, refuse_passphrase, NULL, &key);
    return key;
}

static struct identities load_identities(const struct plan *plan)
{
    const char *agent = getenv("SSH_AUTH_SOCK");
    struct identities identities = {.keys = xcalloc(plan->identity_files.count, sizeof(ssh_key)),
                                    .agent = plan->use_agent && agent && *agent};
    for (size_t i = 0; i < plan->identity_files.count; i++)
        if ((identities.keys[identities.count] = load_key(plan->identity_files.items[i])))
            identities.count++;
    if (!identities.count && !identities.agent)
        give_up(DIRECT_HAND_OVER, "a login with no key at hand");
    return identities;
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* An address that is not the last gets a share of the time, so a dead one hides no live one. */
static int connect_to(const struct addrinfo *address, int64_t share_ms)
{
    int fd = socket(address->ai_family, SOCK_STREAM, 0);
    struct timeval limit = clock_timeval(address->ai_next ? share_ms : 0);
    if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) < 0 ||
                    connect(fd, address->ai_addr, address->ai_addrlen) < 0))
        file_close(&fd);
    return fd;
}

static int dial(const struct plan *plan, int64_t timeout_ms)
{
    char port[16];
    snprintf(port, sizeof port, "%d", plan->port);
    struct addrinfo *addresses, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int status = getaddrinfo(plan->host_name, port, &hints, &addresses), count = 0, fd = -1;
    if (status != 0)
        give_up(DIRECT_FAILED, "cannot resolve %s: %s", plan->host_name, gai_strerror(status));
    for (const struct addrinfo *address = addresses; address; address = address->ai_next)
        count++;
    for (const struct addrinfo *address = addresses; address && fd < 0; address = address->ai_next)
        fd = connect_to(address, timeout_ms / count);
    if (fd < 0)
        give_up(errno == ECONNRESET ? DIRECT_DROPPED : DIRECT_FAILED,
                "cannot connect to %s port %s: %m", plan->host_name, port);
    freeaddrinfo(addresses);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    if (plan->alive_seconds) {
        set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, plan->alive_seconds);
        set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, plan->alive_seconds);
        set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, plan->alive_count);
    }
    return fd;
}

static ssh_session shake_hands(int fd, const struct plan *plan, const struct known_hosts *known)
{
    char *algorithms = known_hosts_algorithms(known);
    ssh_session session = ssh_new();
    if (!session || ssh_options_set(session, SSH_OPTIONS_PROCESS_CONFIG, &(bool){false}) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_FD, &fd) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_HOST, "host") < 0 || /* it refuses many real names */
        ssh_options_set(session, SSH_OPTIONS_KNOWNHOSTS, "/dev/null") < 0 ||
        ssh_options_set(session, SSH_OPTIONS_GLOBAL_KNOWNHOSTS, "/dev/null") < 0 ||
        ssh_options_set(session, SSH_OPTIONS_USER, plan->user) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_KEY_EXCHANGE, plan->key_exchanges) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_CIPHERS_C_S, plan->ciphers) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_CIPHERS_S_C, plan->ciphers) < 0 ||
        ssh_options_set(session, SSH_OPTIONS_HOSTKEYS, algorithms) < 0)
        give_up(DIRECT_HAND_OVER, "an option that libssh lacks");
    free(algorithms);
    ssh_set_blocking(session, 0);
    int status;
    while ((status = ssh_connect(session)) == SSH_AGAIN && relay_wait(session))
        continue;
    if (status != SSH_OK) {
        if (!ssh_get_serverbanner(session))
            give_up(DIRECT_DROPPED,
                    "%s port %d hung up before the login (sshd's MaxStartups or "
                    "PerSourcePenalties?)",
                    plan->host_name, plan->port);
        give_up(DIRECT_HAND_OVER, "a key exchange that libssh failed (%s)", ssh_get_error(session));
    }
    ssh_key key;
    if (ssh_get_server_publickey(session, &key) != SSH_OK || !known_hosts_accept(known, key))
        give_up(DIRECT_HAND_OVER, "a host key that is not the known one");
    ssh_key_free(key);
    return session;
}

/* With no key, those of the agent. */
static int offer(ssh_session session, ssh_key key)
{
    int result;
    do
        result =
            key ? ssh_userauth_publickey(session, NULL, key) : ssh_userauth_agent(session, NULL);
    while (result == SSH_AUTH_AGAIN && relay_wait(session));
    return result;
}

static void authenticate(ssh_session session, const struct plan *plan,
                         const struct identities *identities)
{
    int result = SSH_AUTH_DENIED;
    if (identities->agent && !plan->named_identities)
        result = offer(session, NULL);
    for (size_t i = 0; i < identities->count && result == SSH_AUTH_DENIED; i++)
        result = offer(session, identities->keys[i]);
    if (identities->agent && plan->named_identities && result == SSH_AUTH_DENIED)
        result = offer(session, NULL);
    if (result != SSH_AUTH_SUCCESS)
        give_up(DIRECT_HAND_OVER, "a login that the keys at hand do not complete");
}

/* The server may refuse any of them. */
static void send_environment(ssh_channel channel, const struct strv *patterns)
{
    for (char **variable = environ; *variable; variable++) {
        size_t length = strcspn(*variable, "=");
        char *name = xstrndup(*variable, length);
        if ((*variable)[length] && pattern_any_matches(patterns, name))
            while (ssh_channel_request_env(channel, name, *variable + length + 1) == SSH_AGAIN &&
                   relay_wait(ssh_channel_get_session(channel)))
                continue;
        free(name);
    }
}

static ssh_session log_in(const struct direct_request *request)
{
    const struct plan *plan = request->plan;
    struct known_hosts known = {0};
    struct error error;
    if (known_hosts_read(&known, &plan->known_hosts_files, plan->known_as, &error) < 0)
        give_up(DIRECT_HAND_OVER, "%s", error.text);
    struct identities identities = load_identities(plan);
    ssh_session session = shake_hands(dial(plan, request->connect_timeout_ms), plan, &known);
    authenticate(session, plan, &identities);
    for (size_t i = 0; i < identities.count; i++)
        ssh_key_free(identities.keys[i]);
    free(identities.keys);
    known_hosts_free(&known);
    return session;
}

/* libcrypto builds a table at the first use of each kind of algorithm, which costs more than the
 * login's arithmetic. It reseeds its generator after a fork. */
void direct_prepare(void)
{
    static bool done;
    if (done)
        return;
    done = true;
    unsigned char digest[EVP_MAX_MD_SIZE];
    EVP_Digest("", 0, digest, NULL, EVP_sha256(), NULL);
    ssh_get_random(digest, sizeof digest, 0);
    EVP_PKEY_CTX *exchange = EVP_PKEY_CTX_new_id(EVP_PKEY_X25519, NULL);
    EVP_PKEY_CTX_free(exchange);
}

int direct_run(void *context)
{
    const struct direct_request *request = context;
    ssh_session session = log_in(request);
    ssh_channel channel = ssh_channel_new(session);
    int status = SSH_ERROR;
    while (channel && (status = ssh_channel_open_session(channel)) == SSH_AGAIN &&
           relay_wait(session))
        continue;
    if (status != SSH_OK)
        give_up(DIRECT_FAILED, "cannot open a session: %s", ssh_get_error(session));
    send_environment(channel, &request->plan->send_env);
    dprintf(REPORT_FD, "%c", DIRECT_STARTED);
    struct relay_result result;
    struct error error;
    if (relay_run(channel, request->command, &result, &error) < 0)
        give_up(DIRECT_FAILED, "%s", error.text);
    if (result.signalled)
        dprintf(REPORT_FD, "%c", DIRECT_SIGNALLED);
    ssh_disconnect(session);
    return result.exit_code;
}
