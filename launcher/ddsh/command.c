#include "launcher/ddsh/command.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

struct parameters {
    const char *host;
    const char *user;
    size_t index;
};

static void add_filled(struct strv *list, const char *text, const struct parameters *parameters)
{
    struct buffer filled = {0};
    for (; *text; text++) {
        char letter = *text == '%' && text[1] && strchr("hun%", text[1]) ? *++text : 0;
        if (letter == 'h' || letter == 'u')
            buffer_add_text(&filled, letter == 'h' ? parameters->host : parameters->user);
        else if (letter == 'n')
            buffer_printf(&filled, "%zu", parameters->index);
        else
            buffer_add_u8(&filled, *text);
    }
    strv_take(list, buffer_take(&filled));
}

static void add_all_filled(struct strv *list, char *const *texts,
                           const struct parameters *parameters)
{
    for (; texts && *texts; texts++)
        add_filled(list, *texts, parameters);
}

/* As in pdsh, the variables are split at blanks, with no quoting. */
static void take_ssh_arguments(struct command *command, const struct parameters *parameters)
{
    const char *added = getenv("PDSH_SSH_ARGS_APPEND"), *own = getenv("PDSH_SSH_ARGS");
    struct strv words = {0};
    strv_split(&words, added ? added : "", " \t");
    size_t added_count = words.count;
    strv_split(&words, own ? own : "", " \t");
    add_all_filled(&command->ssh_arguments, words.items, parameters);
    command->request.ssh_arguments = command->ssh_arguments.items;
    command->request.replace_ssh_defaults = words.count > added_count;
    if (own && strstr(own, "%h"))
        command->request.destination.host = NULL;
    strv_free(&words);
}

void command_make(struct command *command, const struct options *options, size_t index,
                  char *const *words, bool is_line)
{
    const struct target *target = &options->targets.items[index];
    struct destination destination = target->destination;
    destination.user = destination.user ? destination.user : options->user;
    struct parameters parameters = {
        destination.host, destination.user ? destination.user : options->local_user, index};
    enum transport transport = target->transport ? target->transport : options->transport;
    *command = (struct command){.is_local = transport == TRANSPORT_EXEC};
    const char *path = getenv("DSHPATH");
    if (command->is_local && is_line)
        strv_add_all(&command->argv, (char *[]){"sh", "-c", NULL});
    else if (!command->is_local && path)
        strv_take(&command->argv, xasprintf("PATH=%s;", path));
    add_all_filled(&command->argv, words, &parameters);
    if (command->is_local)
        return;
    command->text = strv_join(&command->argv, " ");
    command->request = (struct remote_request){.destination = destination,
                                               .command = command->text,
                                               .connect_timeout_ms = options->connect_timeout_ms};
    take_ssh_arguments(command, &parameters);
}

void command_free(struct command *command)
{
    strv_free(&command->argv);
    strv_free(&command->ssh_arguments);
    free(command->text);
}
