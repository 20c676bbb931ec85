#include "launcher/spawn/plan.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/number.h"
#include "launcher/spawn/pattern.h"

enum { SSH_PORT = 22, ALIVE_COUNT = 3, ALIVE_SECONDS_LIMIT = 32767, ALIVE_COUNT_LIMIT = 127 };

#define KEY_EXCHANGES                                                                              \
    "curve25519-sha256,curve25519-sha256@libssh.org,ecdh-sha2-nistp256,ecdh-sha2-nistp384,"        \
    "ecdh-sha2-nistp521"
/* All authenticate by themselves, which makes MACs irrelevant. */
#define CIPHERS "aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com"

/* The keywords that libssh can serve, and the values for which it can. The first that applies to a
 * host counts, as in ssh. */
static const struct {
    const char *keyword;
    const char *values;
} settings[] = {
    /* Followed. */
    {"ciphers", "*"},
    {"globalknownhostsfile", "*"},
    {"hostkeyalias", "*"},
    {"hostname", "*"},
    {"identitiesonly", "yes,no"},
    {"kexalgorithms", "*"},
    {"port", "*"},
    {"serveralivecountmax", "*"},
    {"serveraliveinterval", "*"},
    {"user", "*,!*%*,!*$*"},
    {"userknownhostsfile", "*"},
    /* Harmless at these values. */
    {"addressfamily", "any"},
    {"canonicalizehostname", "no"},
    {"checkhostip", "no"},
    {"controlpath", "none"},
    {"gssapidelegatecredentials", "no"},
    {"gssapikeyexchange", "no"},
    {"hostbasedauthentication", "no"},
    {"hostkeyalgorithms", "+*"},
    {"preferredauthentications", "publickey*"},
    {"proxycommand", "none"},
    {"proxyjump", "none"},
    {"pubkeyacceptedalgorithms", "+*"},
    {"pubkeyacceptedkeytypes", "+*"},
    {"pubkeyauthentication", "yes"},
    {"verifyhostkeydns", "no"},
    /* Without effect once the host's key is known and ours is accepted, or overridden for ssh. */
    {"addkeystoagent", "*"},
    {"batchmode", "*"},
    {"challengeresponseauthentication", "*"},
    {"compression", "*"},
    {"connecttimeout", "*"},
    {"controlmaster", "*"},
    {"controlpersist", "*"},
    {"escapechar", "*"},
    {"forwardagent", "*"},
    {"forwardx11", "*"},
    {"forwardx11trusted", "*"},
    {"gssapiauthentication", "*"},
    {"hashknownhosts", "*"},
    {"ignoreunknown", "*"},
    {"ipqos", "*"},
    {"kbdinteractiveauthentication", "*"},
    {"loglevel", "*"},
    {"macs", "*"},
    {"numberofpasswordprompts", "*"},
    {"passwordauthentication", "*"},
    {"protocol", "*"},
    {"remotecommand", "*"},
    {"requesttty", "*"},
    {"stricthostkeychecking", "*"},
    {"tcpkeepalive", "*"},
    {"updatehostkeys", "*"},
    {"usekeychain", "*"},
    {"visualhostkey", "*"},
};

struct reading {
    const struct local_user *local;
    const struct destination *destination;
    const struct strv *values[COUNT_OF(settings)];
    struct strv identity_files;
    struct plan *plan;
    struct error *why_not;
};

static int setting_index(const char *keyword)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (strcmp(settings[i].keyword, keyword) == 0)
            return (int)i;
    return -1;
}

static const struct strv *values_of(const struct reading *reading, const char *keyword)
{
    int index = setting_index(keyword);
    return index < 0 ? NULL : reading->values[index];
}

static const char *value_of(const struct reading *reading, const char *keyword,
                            const char *otherwise)
{
    const struct strv *values = values_of(reading, keyword);
    return values ? values->items[0] : otherwise;
}

static const char *remote_user(const struct reading *reading)
{
    const char *given = reading->destination->user;
    return given ? given : value_of(reading, "user", reading->local->name);
}

/* Replaces each %x whose letter is in `letters`. NULL if something else would need replacing. */
static char *expand(const char *text, const char *letters, const char *const *replacements)
{
    struct buffer result = {0};
    for (; *text; text++) {
        const char *letter = *text == '%' && text[1] ? strchr(letters, text[1]) : NULL;
        if (letter) {
            buffer_add_text(&result, replacements[letter - letters]);
            text++;
        } else if (*text == '%' || *text == '$') {
            buffer_free(&result);
            return NULL;
        } else {
            buffer_add_u8(&result, *text);
        }
    }
    return buffer_take(&result);
}

static char *host_name(const struct reading *reading)
{
    char *name = expand(value_of(reading, "hostname", "%h"), "h%",
                        (const char *[]){reading->destination->host, "%"});
    return name ? pattern_lower(name) : NULL;
}

/* These return 1 for a match, 0 for none, and -1 where only ssh can tell. */

static int criterion_matches(const struct reading *reading, const char *name, const char *list)
{
    if (strcasecmp(name, "user") == 0)
        return pattern_list_matches(list, remote_user(reading));
    if (strcasecmp(name, "localuser") == 0)
        return pattern_list_matches(list, reading->local->name);
    char *host = strcasecmp(name, "host") == 0           ? host_name(reading)
                 : strcasecmp(name, "originalhost") == 0 ? xstrdup(reading->destination->host)
                                                         : NULL;
    char *patterns = pattern_lower(xstrdup(list));
    int result = host ? pattern_list_matches(patterns, pattern_lower(host)) : -1;
    free(patterns);
    free(host);
    return result;
}

static int block_matches(const struct reading *reading, const struct directive *block)
{
    const struct strv *words = &block->arguments;
    if (strcmp(block->keyword, "host") == 0)
        return pattern_any_matches(words, reading->destination->host);
    if (words->count == 1 && strcasecmp(words->items[0], "all") == 0)
        return 1;
    if (words->count % 2)
        return -1;
    bool matches = true;
    for (size_t i = 0; i < words->count; i += 2) {
        bool negated = words->items[i][0] == '!';
        const char *name = words->items[i] + negated;
        if (!matches && strcasecmp(name, "exec") == 0)
            continue;
        int result = criterion_matches(reading, name, words->items[i + 1]);
        if (result < 0)
            return -1;
        matches = matches && result != negated;
    }
    return matches;
}

static bool take_setting(struct reading *reading, const struct directive *directive)
{
    const struct strv *values = &directive->arguments;
    if (strcmp(directive->keyword, "identityfile") == 0) {
        strv_add_all(&reading->identity_files, values->items);
        return true;
    }
    if (strcmp(directive->keyword, "sendenv") == 0) {
        strv_add_all(&reading->plan->send_env, values->items);
        for (size_t i = 0; i < values->count; i++)
            if (values->items[i][0] == '-')
                return false;
        return true;
    }
    int index = setting_index(directive->keyword);
    if (index < 0 || reading->values[index])
        return index >= 0;
    reading->values[index] = values;
    return pattern_list_matches(settings[index].values, values->items[0]);
}

static int needs_ssh(const struct reading *reading, const char *keyword)
{
    return error_set(reading->why_not, "the ssh configuration's %s", keyword);
}

/* Blocks are looked at even in a file that is not `wanted`: Match final acts from anywhere. */
static int read_directives(struct reading *reading, const struct config_file *file, bool wanted)
{
    bool active = wanted;
    for (size_t i = 0; i < file->count; i++) {
        const struct directive *directive = &file->directives[i];
        const char *keyword = directive->keyword;
        if (strcmp(keyword, "host") == 0 || strcmp(keyword, "match") == 0) {
            int matches = directive->unclear ? -1 : block_matches(reading, directive);
            if (matches < 0)
                return needs_ssh(reading, keyword);
            active = wanted && matches;
        } else if (strcmp(keyword, "include") == 0) {
            if (directive->unclear)
                return needs_ssh(reading, "files");
            for (size_t k = 0; k < directive->include_count; k++)
                if (read_directives(reading, &directive->include[k], active) < 0)
                    return -1;
        } else if (active && (directive->unclear || !take_setting(reading, directive))) {
            return needs_ssh(reading, keyword);
        }
    }
    return 0;
}

static int plan_paths(const struct reading *reading, const struct strv *named, const char *defaults,
                      struct strv *paths)
{
    const struct plan *plan = reading->plan;
    const struct local_user *local = reading->local;
    const char *tokens[] = {local->home, local->name, plan->host_name, plan->user, "%"};
    struct strv fallback = {0};
    strv_split(&fallback, defaults, " ");
    named = named && named->count ? named : &fallback;
    int result = 0;
    for (size_t i = 0; i < named->count && result == 0; i++) {
        const char *name = named->items[i];
        bool in_home = text_starts_with(name, "~/");
        char *path = expand(name + in_home, "duhr%", tokens);
        if (path && path[0] == '/')
            strv_take(paths, xasprintf("%s%s", in_home ? local->home : "", path));
        else
            result = needs_ssh(reading, name);
        free(path);
    }
    strv_free(&fallback);
    return result;
}

static int plan_number(const struct reading *reading, const char *keyword, int limit, int *number)
{
    const char *text = value_of(reading, keyword, NULL);
    int64_t value = *number;
    if (text && number_parse_int(text, 0, limit, &value, reading->why_not) < 0)
        return needs_ssh(reading, keyword);
    *number = (int)value;
    return 0;
}

/* Those of ours that the setting allows. A first choice that we lack may be there for its strength,
 * as a post-quantum exchange is, so it is left to ssh. */
static int plan_algorithms(const struct reading *reading, const char *keyword, const char *ours,
                           char **list)
{
    const char *setting = value_of(reading, keyword, "+");
    char mode = setting[0] && strchr("+-^", setting[0]) ? *setting++ : '=';
    struct strv known = {0}, allowed = {0};
    strv_split(&known, ours, ",");
    for (size_t i = 0; i < known.count; i++)
        if (mode == '+' || mode == '^' ||
            pattern_list_matches(setting, known.items[i]) == (mode == '='))
            strv_add(&allowed, known.items[i]);
    char *first = xstrndup(setting, strcspn(setting, ","));
    bool good = allowed.count && (mode == '+' || mode == '-' || strv_contains(&known, first));
    *list = strv_join(&allowed, ",");
    free(first);
    strv_free(&known);
    strv_free(&allowed);
    return good ? 0 : needs_ssh(reading, keyword);
}

static int plan_names(const struct reading *reading, struct plan *plan)
{
    plan->user = xstrdup(remote_user(reading));
    plan->host_name = host_name(reading);
    if (!plan->host_name)
        return needs_ssh(reading, "hostname");
    if (reading->destination->port)
        plan->port = reading->destination->port;
    else if (plan_number(reading, "port", UINT16_MAX, &plan->port) < 0)
        return -1;
    const char *alias = value_of(reading, "hostkeyalias", NULL);
    plan->known_as = alias                    ? pattern_lower(xstrdup(alias))
                     : plan->port == SSH_PORT ? xstrdup(plan->host_name)
                                              : xasprintf("[%s]:%d", plan->host_name, plan->port);
    return 0;
}

static int plan_keys(const struct reading *reading, struct plan *plan)
{
    plan->named_identities = reading->identity_files.count > 0;
    plan->use_agent = strcmp(value_of(reading, "identitiesonly", "no"), "no") == 0;
    if (plan_paths(reading, &reading->identity_files,
                   "~/.ssh/id_rsa ~/.ssh/id_ecdsa ~/.ssh/id_ed25519", &plan->identity_files) < 0 ||
        plan_paths(reading, values_of(reading, "userknownhostsfile"),
                   "~/.ssh/known_hosts ~/.ssh/known_hosts2", &plan->known_hosts_files) < 0)
        return -1;
    return plan_paths(reading, values_of(reading, "globalknownhostsfile"),
                      "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2",
                      &plan->known_hosts_files);
}

int plan_make(struct plan *plan, const struct config_file *config, const struct local_user *local,
              const struct destination *destination, struct error *why_not)
{
    *plan = (struct plan){.port = SSH_PORT, .alive_count = ALIVE_COUNT};
    struct reading reading = {
        .local = local, .destination = destination, .plan = plan, .why_not = why_not};
    bool failed =
        read_directives(&reading, config, true) < 0 || plan_names(&reading, plan) < 0 ||
        plan_keys(&reading, plan) < 0 ||
        plan_algorithms(&reading, "kexalgorithms", KEY_EXCHANGES, &plan->key_exchanges) < 0 ||
        plan_algorithms(&reading, "ciphers", CIPHERS, &plan->ciphers) < 0 ||
        plan_number(&reading, "serveralivecountmax", ALIVE_COUNT_LIMIT, &plan->alive_count) < 0 ||
        plan_number(&reading, "serveraliveinterval", ALIVE_SECONDS_LIMIT, &plan->alive_seconds) < 0;
    strv_free(&reading.identity_files);
    return failed ? -1 : 0;
}

void plan_free(struct plan *plan)
{
    free(plan->host_name);
    free(plan->user);
    free(plan->known_as);
    strv_free(&plan->known_hosts_files);
    strv_free(&plan->identity_files);
    strv_free(&plan->send_env);
    free(plan->key_exchanges);
    free(plan->ciphers);
    *plan = (struct plan){0};
}

struct search {
    struct reading reading;
    const char *keyword, *value;
};

/* `applies` is as block_matches gives it. True once the search is over. */
static bool search_setting(struct search *search, const struct directive *directive, int applies)
{
    const char *keyword = directive->keyword;
    bool is_sure = applies > 0 && !directive->unclear;
    if (strcmp(keyword, "hostname") == 0 || strcmp(keyword, "user") == 0) /* Match looks at them */
        return !values_of(&search->reading, keyword) &&
               !(is_sure && take_setting(&search->reading, directive));
    if (strcmp(keyword, search->keyword) != 0)
        return strcmp(keyword, "proxycommand") == 0 && strcmp(search->keyword, "proxyjump") == 0;
    search->value = is_sure ? directive->arguments.items[0] : NULL;
    return true;
}

static bool search_file(struct search *search, const struct config_file *file, int wanted)
{
    int applies = wanted;
    bool is_over = false;
    for (size_t i = 0; i < file->count && !is_over; i++) {
        const struct directive *directive = &file->directives[i];
        const char *keyword = directive->keyword;
        if (strcmp(keyword, "host") == 0 || strcmp(keyword, "match") == 0) {
            int matches = directive->unclear ? -1 : block_matches(&search->reading, directive);
            applies = matches > 0 ? wanted : matches;
        } else if (applies && strcmp(keyword, "include") == 0) {
            is_over = directive->unclear;
            for (size_t k = 0; k < directive->include_count && !is_over; k++)
                is_over = search_file(search, &directive->include[k], applies);
        } else if (applies) {
            is_over = search_setting(search, directive, applies);
        }
    }
    return is_over;
}

const char *plan_look_up(const struct config_file *config, const struct local_user *local,
                         const struct destination *destination, const char *keyword)
{
    struct search search = {{.local = local, .destination = destination}, keyword, NULL};
    return search_file(&search, config, 1) ? search.value : "none";
}
